"""The special tokens: which are put around a text, which plays each role, and which stop the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from validator.loaders.llama_cpp_text import llama_text
from validator.report import Finding, Severity
from validator.rules.auxiliary import STOP_TOKENS_CHANGED, TOKENIZER_CHANGED
from validator.text.child import TextError
from validator.text.compare.sides import Sides, error_if
from validator.text.stored_templates import DEFAULT_TEMPLATE
from validator.text.templates import turn_endings
from validator.text.tokenizer import Algorithm, Framing, Token, Tokenizer
from validator.text.wording import MAX_TOKENS_SHOWN, quoted

# llama.cpp does nothing with these but stop at them.
_STOPPING_ROLES = ("eot_token", "eom_token")


def changes(sides: Sides) -> list[Finding]:
    """Give one finding for each key of a GGUF file, as a wrong id shows in several ways."""
    found = [*_framing_changes(sides), *_role_changes(sides)]
    if not sides.model.storage.is_gguf:
        return found
    if not any(each.rule == STOP_TOKENS_CHANGED.id and each.severity is Severity.ERROR for each in found):
        found += _stop_changes(sides)
    found += _suppressed_changes(sides)
    by_key: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda each: each.severity.rank):
        by_key.setdefault(finding.subject, finding)
    return list(by_key.values())


def _framed(tokens: Sequence[Token | None], tokenizer: Tokenizer) -> str:
    shown = ("the text" if token is None else quoted(tokenizer.text(token)) for token in tokens[:MAX_TOKENS_SHOWN])
    return f"[{', '.join(shown)}]"


def _framing_changes(sides: Sides) -> Iterator[Finding]:
    source, model = sides.source, sides.model
    if not (source.framings and model.framings):
        return
    if set(source.framings).isdisjoint(model.framings):
        expected, found = source.framings[0], model.framings[0]
        now = _framed([*found.before, None, *found.after], model)
        was = _framed([*expected.before, None, *expected.after], source)
        closing = "sep_token" if model.algorithm is Algorithm.WORDPIECE else "eos_token"
        for side, role, wanted, got in zip(Framing._fields, ("bos_token", closing), expected, found, strict=True):
            if wanted != got:
                # GGUF has room for one token on each side. Where there are more, the chat template writes them.
                is_inexpressible = sides.is_conversion and len(wanted) > 1 and got in ((), wanted[:1], wanted[-1:])
                part = role if model.storage.is_gguf and len(wanted) == len(got) else side
                message = f"a text becomes {now}, but {was} in the source"
                yield sides.changed(part, message, Severity.NOTE if is_inexpressible else Severity.ERROR)
    elif source.pair and model.pair and list(source.pair) != list(model.pair):
        message = f"two texts become {_framed(model.pair, model)}, but {_framed(source.pair, source)} in the source"
        # The converter writes no flags for some post-processors, and a checkpoint without one says nothing of pairs.
        is_unstated = sides.is_conversion and model.storage.place("pair") in model.storage.absent
        yield sides.changed("pair", message, error_if(len(source.pair) > 2 and not is_unstated))


def _role_changes(sides: Sides) -> Iterator[Finding]:
    source, model = sides.source, sides.model
    roles = dict(source.roles)
    if sides.is_conversion:  # as the converter does
        roles = {role: ids[0] for role, ids in source.configured.items() if ids and ids[0] in source.tokens} | roles
    for role, expected in roles.items():
        found = model.roles.get(role)
        is_same = found == expected or (found is not None and model.text(found) == source.text(expected))
        if not is_same and (severity := _role_severity(sides, role, expected, found)):
            rule = STOP_TOKENS_CHANGED if role == "eos_token" else TOKENIZER_CHANGED
            message = f"{role} is {model.describe(found)}, but {source.describe(expected)} in the source"
            yield sides.changed(role, message, severity, rule)


def _role_severity(sides: Sides, role: str, expected: Token, found: Token | None) -> Severity | None:
    source, model = sides.source, sides.model
    if not model.storage.is_gguf:
        return error_if(role != "pad_token")  # padding is masked out
    has_no_key = role not in model.storage.places or role in _STOPPING_ROLES
    # The converter gives these two roles to whichever tokens frame a text.
    framed = ({"bos_token": framing.before, "eos_token": framing.after} for framing in source.framings)
    frames_a_text = any(found in by_role.get(role, ()) for by_role in framed)
    if has_no_key or isinstance(expected, str) or (sides.is_conversion and frames_a_text):
        return None
    is_written = any(role in template for template in model.templates.values())
    stops_anyway = found is None and expected in model.stops
    is_used = {
        "eos_token": is_written or not (stops_anyway or model.algorithm is Algorithm.WORDPIECE),
        "bos_token": is_written,
        "unk_token": model.algorithm in (Algorithm.WORDPIECE, Algorithm.UNIGRAM),
    }.get(role, False)
    is_unstated = any(side.storage.place(role) in side.storage.absent for side in (source, model))
    if is_unstated and not is_used:
        return None
    has_only_pieces = sides.is_conversion and source.algorithm is Algorithm.UNIGRAM and not source.pipeline
    if is_unstated and role == "unk_token" and has_only_pieces:
        return Severity.WARNING  # the converter finds this id only in tokenizer.json
    # A checkpoint's files can disagree among themselves, and converters differ in which they believe.
    return error_if(is_used and found not in source.configured.get(role, ()))


def _stop_changes(sides: Sides) -> Iterator[Finding]:
    source, model = sides.source, sides.model
    if model.algorithm in (None, Algorithm.WORDPIECE):
        return
    # A config that nobody adjusted names ordinary tokens.
    lost = sorted(
        index
        for index in source.stops - model.stops
        if index in source.added and model.text(index) == source.text(index)
    )
    known = (*llama_text().special_by_spelling, *(source.text(each) for each in source.configured.get("eos_token", ())))
    gained = sorted(index for index in model.stops - source.stops if model.text(index) not in known)
    if not (lost or gained):
        return
    try:
        endings = turn_endings(source)
    except TextError:  # that is the template's own finding
        endings = []

    for index in lost[:MAX_TOKENS_SHOWN]:
        runs_on = any(index in ending and model.stops.isdisjoint(ending[: ending.index(index)]) for ending in endings)
        why = "with which the chat template ends a turn" if runs_on else "as the source does"
        is_harmful = runs_on or (not sides.is_conversion and DEFAULT_TEMPLATE not in source.templates)
        message = f"llama.cpp does not stop at {model.describe(index)}, {why}"
        yield sides.changed(_role_of(index, source), message, error_if(is_harmful), STOP_TOKENS_CHANGED)
    for index in gained:
        is_ordinary = index in source.tokens and not source.added.get(index)
        # A special token cuts an answer short only if the model was taught to write it before the end of its turn.
        is_written = any(model.text(index) in template for template in source.templates.values())
        if is_ordinary or (is_written and not any(index in ending for ending in endings)) or not sides.is_conversion:
            message = f"llama.cpp stops at {model.describe(index)}, and the source does not"
            yield sides.changed(_role_of(index, model), message, error_if(is_ordinary), STOP_TOKENS_CHANGED)


def _role_of(index: int, tokenizer: Tokenizer) -> str:
    """Name the part that makes a token a stop token."""
    stopping = (role for role in tokenizer.roles if role.startswith(("eo", "fim")))
    return next((role for role in stopping if tokenizer.roles[role] == index), "stops")


def _suppressed_changes(sides: Sides) -> Iterator[Finding]:
    source, model = sides.source, sides.model
    if gained := sorted((model.suppressed - source.suppressed) & source.tokens.keys()):
        stops = [index for index in gained if index in source.stops]
        message = f"{len(gained):,} more tokens are never sampled, such as {model.describe((stops or gained)[0])}"
        yield sides.changed("suppressed", message, error_if(stops or not sides.is_conversion))
    elif (lost := sorted(source.suppressed - model.suppressed)) and not sides.is_conversion:
        message = f"{len(lost):,} tokens can be sampled that the source forbids, such as {model.describe(lost[0])}"
        yield sides.changed("suppressed", message)
