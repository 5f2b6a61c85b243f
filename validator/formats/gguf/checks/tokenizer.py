"""The `tokenizer.*` keys of a GGUF model: alone, and against those of a float GGUF."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from itertools import zip_longest

from validator.formats.gguf import tokenizer as keys
from validator.formats.gguf.file.metadata import Metadata, Value
from validator.formats.gguf.file.reader import EMBEDDING, GgufModel
from validator.loaders.llama_cpp import loaders
from validator.loaders.llama_cpp_text import llama_text
from validator.report import Finding, Severity, first_few
from validator.rules import auxiliary as rules
from validator.rules.gguf import METADATA_CHANGED
from validator.rules.reading import BY_DAMAGE
from validator.rules.settings import LOADER_VERSIONS_DISAGREE
from validator.system.errors import ReadError
from validator.text.faults import endless_turns, template_faults
from validator.text.tokenizer import Tokenizer
from validator.text.wording import MAX_CHARACTERS, quoted

NO_VOCABULARY = ("none", "no_vocab")
# Each further template has a key of its own, and this one only repeats their names.
_TEMPLATE_NAMES = "tokenizer.chat_templates"
_ARRAY_TYPES = {"tokens": ["STRING"], "merges": ["STRING"], "token_type": ["INT32"], "scores": ["FLOAT32", "INT32"]}


def is_tokenizer_key(key: str) -> bool:
    """`token_type_count` is the size of a tensor, and is judged with the model's other sizes."""
    return key.startswith("tokenizer.") and key != keys.PREFIX + "token_type_count"


def tokenizer_keys(metadata: Metadata) -> list[str]:
    return [key for key in metadata if is_tokenizer_key(key) and key != _TEMPLATE_NAMES]


def check_alone(model: GgufModel, *, has_source: bool) -> Iterator[Finding]:
    """Will llama.cpp load the tokenizer, and can it chat with the template?

    Whether a model should have a tokenizer at all is shown by its source, and without one by its architecture.
    """
    metadata = model.metadata
    if metadata is None:
        return
    templates = [(keys.template_key(name), text) for name, text in keys.read_templates(metadata).items()]
    yield from template_faults(templates, for_llama_cpp=True)
    has_vocabulary = keys.MODEL in metadata or keys.TOKENS in metadata
    needs_one = not has_source and EMBEDDING in model.tensors and bool(loaders(metadata.architecture or ""))
    if not (has_vocabulary or needs_one) or not model.is_model:
        return
    refusals = [*_wrong_types(metadata), *_wrong_names(metadata)]
    yield from refusals
    if any(finding.severity is Severity.ERROR for finding in refusals) or metadata.text(keys.MODEL) in NO_VOCABULARY:
        return
    try:
        tokenizer = keys.read_tokenizer(metadata, with_ranks=False)
    except ReadError as error:
        yield BY_DAMAGE[error.damage].at(keys.TOKENS, error.message)
        return
    yield from _unusable_vocabulary(metadata, tokenizer)
    yield from endless_turns(tokenizer)
    yield from _ignored_keys(tokenizer)


def _refused(key: str, fault: str, severity: Severity = Severity.ERROR) -> Finding:
    return rules.TOKENIZER_NOT_LOADABLE.at(key, fault, severity=severity)


def _wrong_types(metadata: Metadata) -> Iterator[Finding]:
    arrays = {key: [f"array of {name}" for name in names] for key, names in _ARRAY_TYPES.items()}
    for key, accepted in {**llama_text().key_types, **arrays}.items():
        value = metadata.get(keys.PREFIX + key)
        if value and value.type_name not in accepted:
            yield _refused(keys.PREFIX + key, f"its type is {value.type_name}, but llama.cpp demands {accepted[0]}")


def _wrong_names(metadata: Metadata) -> Iterator[Finding]:
    known = llama_text()
    model = metadata.text(keys.MODEL)
    name = metadata.text(keys.PRE_TOKENIZER)
    defaults = keys.defaults_of(metadata)
    if model is not None and model not in known.models:
        yield _refused(keys.MODEL, _unknown(model, list(known.models)))
    elif model == "gpt2" and name and defaults is None:
        yield _refused(keys.PRE_TOKENIZER, _unknown(name, list(known.pre_tokenizers)))
    elif model == "gpt2" and not name:
        message = "the key is missing, so llama.cpp splits text by a pattern that few models were trained with"
        yield replace(_refused(keys.PRE_TOKENIZER, message, Severity.WARNING), formerly=rules.TOKENIZER_CHANGED.id)
    elif defaults and defaults.is_later:
        message = f"llama.cpp {known.version} refuses {quoted(name)}; {known.later_version} knows it"
        yield _refused(keys.PRE_TOKENIZER, message, Severity.WARNING)
    required = [keys.MODEL] if model in NO_VOCABULARY else [keys.MODEL, keys.TOKENS]
    for key in required + [keys.MERGES] * bool(defaults and defaults.needs_merges):
        if key not in metadata:
            yield _refused(key, "the key is missing, and llama.cpp refuses the file without it")


def _unknown(name: str, known: list[str]) -> str:
    closest = "".join(f"; the closest is {quoted(each)}" for each in get_close_matches(name[:MAX_CHARACTERS], known, 1))
    return f"llama.cpp refuses {quoted(name)}, in {llama_text().version} and in {llama_text().later_version}{closest}"


def _unusable_vocabulary(metadata: Metadata, tokenizer: Tokenizer) -> Iterator[Finding]:
    texts = tokenizer.tokens.values()
    if len(set(texts)) < len(texts):
        # WordPiece was respelt, so look at the file again. llama.cpp gives each empty token a name of its own.
        counts = Counter(filter(None, keys.read_strings(metadata, keys.TOKENS)))
        if repeated := [text for text, count in counts.items() if count > 1]:
            yield _refused(
                keys.TOKENS, f"llama.cpp aborts on a token that is listed twice, as {quoted(repeated[0])} is"
            )
    framing = tokenizer.framings[0] if tokenizer.framings else ()
    for role in (token for side in framing for token in side if isinstance(token, str)):
        yield _refused(
            tokenizer.storage.place(role), f"every text is to get the {role}, and llama.cpp aborts as there is none"
        )


def _ignored_keys(tokenizer: Tokenizer) -> Iterator[Finding]:
    """The file is as right as it can be, so this is only for the reader's choice of a runtime."""
    known = llama_text()
    for part in ("lowercase", "strips_accents"):
        key = tokenizer.storage.place(part)
        is_read = key.removeprefix(keys.PREFIX) in known.key_types
        if getattr(tokenizer.normalization, part) is False and key not in tokenizer.storage.absent and not is_read:
            message = f"llama.cpp {known.version} takes it to be true whatever it says; {known.later_version} obeys it"
            yield LOADER_VERSIONS_DISAGREE.at(key, message, severity=Severity.NOTE)


def unknown_keys(metadata: Metadata) -> list[str]:
    """List the keys of which it is not known what a runtime does with them."""
    known = {*(keys.PREFIX + key for key in llama_text().keys), "tokenizer.huggingface.json", "tokenizer.rwkv.world"}
    return [key for key in tokenizer_keys(metadata) if key not in known and not keys.is_template_key(key)]


def compare_tokenizers(source: Metadata, model: Metadata) -> tuple[list[Finding], str | None]:
    """Give the findings, and the reason if some part could not be compared. Equal keys are not even parsed."""
    both = dict.fromkeys([*tokenizer_keys(source), *tokenizer_keys(model)])
    differing = [key for key in both if not (key in source and key in model and source[key].has_same_bytes(model[key]))]
    if not differing:
        return [], None
    from validator.text.compare import compare
    from validator.text.compare.sides import Sides

    try:
        findings, undone = compare(Sides(keys.read_tokenizer(source), keys.read_tokenizer(model)))
    except ReadError as error:
        return [], f"the tokenizers were not compared: {error.message}"
    is_followed = all(keys.defaults_of(side) and keys.TOKENS in side for side in (source, model))
    if not is_followed:  # then so are no defaults, and only the templates have been judged rightly
        findings, undone = [finding for finding in findings if keys.is_template_key(finding.subject)], None
    followed = keys.followed_keys() if is_followed else set()
    findings += (
        rules.TOKENIZER_CHANGED.at(key, _difference(key, source, model))
        for key in differing
        if key not in followed and not keys.is_template_key(key) and not _same_items(source.get(key), model.get(key))
    )
    if not findings and not undone:
        message = f"{first_few(differing)}: stored otherwise than in the source, to the same effect"
        findings = [rules.TOKENIZER_RESPELT.at(differing[0], message, related=differing)]
    return [replace(finding, formerly=METADATA_CHANGED.id) for finding in findings], undone


def _same_items(old: Value | None, new: Value | None) -> bool:
    return bool(old and new and all(ours == theirs for ours, theirs in zip_longest(old.items(), new.items())))


def _difference(key: str, source: Metadata, model: Metadata) -> str:
    def shown(value: Value | None) -> str:
        if value is None or value.is_array:
            return f"an array of {value.length:,} items" if value else "absent"
        item = next(value.items())
        return quoted(item.decode(errors="replace")) if isinstance(item, bytes) else str(item)

    now, was = shown(model.get(key)), shown(source.get(key))
    return "its contents differ from the source's" if now == was else f"it is {now}, but {was} in the source"
