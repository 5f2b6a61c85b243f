"""What is wrong with a chat template in itself. This needs no source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from validator.loaders.llama_cpp_text import llama_text
from validator.report import Finding, Severity
from validator.rules import auxiliary as rules
from validator.text.child import ChildUnavailable, TextError
from validator.text.stored_templates import DEFAULT_TEMPLATE
from validator.text.templates import render_samples, turn_endings
from validator.text.tokenizer import Storage, Tokenizer
from validator.text.wording import quoted

# Published models have up to three.
MAX_TEMPLATES = 8
# A template's soundness does not depend on how the special tokens are spelt.
_ANY_TOKENIZER = Tokenizer(Storage(is_gguf=False, home=""), roles={"bos_token": "<s>", "eos_token": "</s>"})


def template_faults(templates: Sequence[tuple[str, str]], *, for_llama_cpp: bool) -> Iterator[Finding]:
    """Check templates, each given after its place. Only an unusual one is rendered, so most need no child process."""
    if len(templates) > MAX_TEMPLATES:
        message = f"there are {len(templates):,} chat templates, above the limit of {MAX_TEMPLATES}"
        yield rules.CHAT_TEMPLATE_INVALID.at(templates[0][0], message)
    for place, template in templates[:MAX_TEMPLATES]:
        from validator.text import syntax  # Jinja takes 40 ms to import

        try:
            tree = syntax.parse(template)
        except TextError as error:
            yield rules.CHAT_TEMPLATE_INVALID.at(place, f"the chat_template does not parse: {error}")
            continue
        if syntax.is_unusual(tree) and (failure := _trial(place, template)):
            yield failure
            if failure.severity is Severity.ERROR:  # the next may take as long
                return
        if for_llama_cpp:
            yield from _beyond_llama_cpp(place, syntax.constructs(tree))


def _trial(place: str, template: str) -> Finding | None:
    try:
        renderings = list(render_samples(template, _ANY_TOKENIZER).values())
    except ChildUnavailable as error:
        return rules.CHAT_TEMPLATE_INVALID.at(
            place, f"the chat_template was not tried: {error}", severity=Severity.NOTE
        )
    except TextError as error:
        return rules.CHAT_TEMPLATE_INVALID.at(place, f"the chat_template cannot be rendered: {error}")
    if all(each.text is None and not each.is_refused for each in renderings):  # it may need variables of its own
        message = f"the chat_template renders no sample conversation: {quoted(renderings[0].error)}"
        return rules.CHAT_TEMPLATE_INVALID.at(place, message, severity=Severity.WARNING)
    return None


def _beyond_llama_cpp(place: str, used: Mapping[str, int]) -> Iterator[Finding]:
    if lacking := [f"{name} (line {line})" for name, line in used.items() if name in llama_text().jinja_lacks]:
        message = f"the Jinja engine of llama.cpp {llama_text().version} lacks {', and '.join(lacking[:3])}"
        yield rules.CHAT_TEMPLATE_UNSUPPORTED.at(place, message, related=lacking)


def endless_turns(tokenizer: Tokenizer) -> Iterator[Finding]:
    """Does llama.cpp stop where the template ends an answer? Rendering is needed only if it names no stop token."""
    template = tokenizer.templates.get(DEFAULT_TEMPLATE)
    stops = ("eos_token", *(tokenizer.text(index) for index in tokenizer.stops))
    if template is None or any(text and text in template for text in stops):
        return
    try:
        answered = next(filter(None, turn_endings(tokenizer)), [])
    except TextError:  # that is the template's own finding
        return
    if (
        tokenizer.stops.isdisjoint(answered)
        and (marker := next(filter(tokenizer.added.get, answered), None)) is not None
    ):
        message = f"the chat template ends a turn with {tokenizer.describe(marker)}, at which llama.cpp does not stop"
        yield rules.TURN_END_NOT_A_STOP.at(tokenizer.storage.place("stops"), message)
