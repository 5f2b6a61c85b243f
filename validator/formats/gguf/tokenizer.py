"""The tokenizer that llama.cpp makes of a GGUF file's `tokenizer.*` keys, with its defaults."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from validator.formats.gguf.file.metadata import Metadata
from validator.loaders.llama_cpp_text import Defaults, llama_text
from validator.system import limits
from validator.text.stored_templates import DEFAULT_TEMPLATE, as_rendered
from validator.text.tokenizer import (
    MAX_TOKENS,
    WORD_START,
    Algorithm,
    Framing,
    Normalization,
    Storage,
    Token,
    Tokenizer,
)

PREFIX = "tokenizer.ggml."
MODEL = PREFIX + "model"
PRE_TOKENIZER = PREFIX + "pre"
TOKENS = PREFIX + "tokens"
MERGES = PREFIX + "merges"
CHAT_TEMPLATE = "tokenizer.chat_template"

ALGORITHMS = {
    "gpt2": Algorithm.BYTE_BPE,
    "llama": Algorithm.PIECE_BPE,
    "gemma4": Algorithm.PIECE_BPE,
    "t5": Algorithm.UNIGRAM,
    "bert": Algorithm.WORDPIECE,
}
# The key of each role. A later one overrides an earlier spelling.
_ROLE_KEYS = (
    *((f"{role}_token", f"{role}_token_id") for role in ("bos", "eos", "eot", "eom", "mask")),
    ("unk_token", "unknown_token_id"),
    ("sep_token", "seperator_token_id"),  # sic
    ("pad_token", "padding_token_id"),
    *((f"fim_{part}_token", f"fim_{part}_token_id") for part in ("pre", "suf", "mid", "pad", "rep", "sep")),
    *((f"fim_{part[:3]}_token", f"{part}_token_id") for part in ("prefix", "suffix", "middle")),
)
_PART_KEYS = {
    "algorithm": "model",
    "tokens": "tokens",
    "added": "token_type",
    "scores": "scores",
    "merges": "merges",
    "pre_tokenizer": "pre",
    "before": "add_bos_token",
    "after": "add_eos_token",
    "pair": "add_sep_token",
    "stops": "eot_token_id",
    "suppressed": "suppress_tokens",
    "leading_space": "add_space_prefix",
    "joins_spaces": "remove_extra_whitespaces",
    "character_map": "precompiled_charsmap",
    "lowercase": "normalizer.lowercase",
    "strips_accents": "normalizer.strip_accents",
}
# The values of llama.cpp's `llama_token_type` whose tokens are matched whole, and whether each is hidden in output.
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_MATCHED_WHOLE = {_UNKNOWN: True, _CONTROL: True, _USER_DEFINED: False}
_RANK_POOLING = 4
# The largest published list of merges takes 10 MB.
MAX_STRINGS_BYTES = 64 * 2**20


def is_language_model(metadata: Metadata) -> bool:
    """A projector or an adapter uses the tokenizer of the model that it is for."""
    return metadata.architecture != "clip" and metadata.text("general.type") in (None, "model")


def defaults_of(metadata: Metadata) -> Defaults | None:
    """Give None for an algorithm that is not followed here, and for names that llama.cpp refuses."""
    model = metadata.text(MODEL)
    if model == "gpt2":
        return llama_text().pre_tokenizers.get(metadata.text(PRE_TOKENIZER) or "default")
    return llama_text().models.get(model or "")


def read_templates(metadata: Metadata) -> dict[str, str]:
    keys = filter(is_template_key, metadata)
    found = {key[len(CHAT_TEMPLATE) + 1 :] or DEFAULT_TEMPLATE: metadata.text(key) for key in keys}
    return {name: as_rendered(text) for name, text in found.items() if text}


def is_template_key(key: str) -> bool:
    return f"{key}.".startswith(f"{CHAT_TEMPLATE}.")


def template_key(name: str) -> str:
    return CHAT_TEMPLATE if name == DEFAULT_TEMPLATE else f"{CHAT_TEMPLATE}.{name}"


def read_strings(metadata: Metadata, key: str) -> list[str]:
    """Read the tokens or the merges, or raise ReadError if there are too many."""
    if key in metadata:
        limits.enforce(f"the length of {key}", metadata[key].length, MAX_TOKENS)
        limits.enforce(f"the size of {key}", metadata[key].stop - metadata[key].start, MAX_STRINGS_BYTES)
    return metadata.texts(key) or []


def read_tokenizer(metadata: Metadata, *, with_ranks: bool = True) -> Tokenizer:
    """Read the keys, or raise ReadError past a limit. `with_ranks` includes the merges and scores."""
    model = metadata.text(MODEL) or ""
    defaults = defaults_of(metadata)
    algorithm = ALGORITHMS.get(model)
    is_spelt_as_pieces = model == "gpt2" and defaults is not None and not defaults.is_byte_level
    texts = read_strings(metadata, TOKENS)
    spelt = _special_by_spelling(texts)
    added = {**_added(metadata, len(texts)), **dict.fromkeys(spelt, True)}
    roles = _roles(metadata, len(texts), defaults)
    stopping = (role for role, key in _ROLE_KEYS if key in llama_text().stopping_keys)
    stops = {roles[role] for role in stopping if role in roles}
    stops.update(index for index, text in spelt.items() if text in llama_text().stops_by_spelling)
    uses_merges = model in ("gpt2", "gemma4")
    templates = read_templates(metadata)
    tokenizer = Tokenizer(
        storage=_storage(metadata, templates, by_pre_tokenizer=is_spelt_as_pieces),
        algorithm=Algorithm.PIECE_BPE if is_spelt_as_pieces else algorithm,
        tokens=dict(enumerate(_as_bert_spells(texts, added) if algorithm is Algorithm.WORDPIECE else texts)),
        added=added,
        scores=_scores(metadata, len(texts)) if model in ("llama", "t5") and with_ranks else {},
        merges=read_strings(metadata, MERGES) if uses_merges and with_ranks else (),
        pre_tokenizer=(metadata.text(PRE_TOKENIZER) or "default") if model == "gpt2" else None,
        roles=roles,
        stops=frozenset(stops),
        suppressed=frozenset(map(int, _numbers(metadata, "suppress_tokens", MAX_TOKENS))),
        templates=templates,
    )
    if defaults is None:
        return tokenizer
    return replace(
        tokenizer,
        ignores_merges=defaults.ignores_merges,
        normalization=_normalization(metadata, model, defaults),
        framings=_framings(metadata, algorithm, roles, defaults),
        pair=_pair(metadata, algorithm, roles, defaults),
    )


def followed_keys() -> set[str]:
    """Name the keys whose whole effect `read_tokenizer` gives."""
    return {PREFIX + key for key in (*_PART_KEYS.values(), *(key for _, key in _ROLE_KEYS))}


def _storage(metadata: Metadata, templates: Mapping[str, str], *, by_pre_tokenizer: bool) -> Storage:
    places = {part: PREFIX + key for part, key in (*_PART_KEYS.items(), *reversed(_ROLE_KEYS))}
    places |= {role: PREFIX + key for role, key in _ROLE_KEYS if PREFIX + key in metadata}
    if by_pre_tokenizer:
        places["algorithm"] = PRE_TOKENIZER
    absent = frozenset(key for key in places.values() if key not in metadata)
    keys = {name: template_key(name) for name in (DEFAULT_TEMPLATE, *templates)}
    return Storage(is_gguf=True, home=MODEL, places=places, templates=keys, absent=absent)


def _flag(metadata: Metadata, key: str, default: bool) -> bool:
    found = metadata.boolean(PREFIX + key)
    return default if found is None else found


def _numbers(metadata: Metadata, key: str, count: int) -> list[float]:
    found = metadata.numbers(PREFIX + key)
    return [] if found is None else np.nan_to_num(found[:count]).tolist()


def _scores(metadata: Metadata, count: int) -> dict[int, float]:
    return dict(enumerate(_numbers(metadata, "scores", count) or [0.0] * count))


def _added(metadata: Metadata, count: int) -> dict[int, bool]:
    types = metadata.numbers(PREFIX + "token_type")
    if types is None:
        return {}
    found = np.flatnonzero(np.isin(types[:count], list(_MATCHED_WHOLE))).tolist()
    return {index: _MATCHED_WHOLE[int(types[index])] for index in found}


def _special_by_spelling(texts: list[str]) -> dict[int, str]:
    return {texts.index(text): text for text in sorted(set(llama_text().special_by_spelling).intersection(texts))}


def _as_bert_spells(texts: Sequence[str], added: Mapping[int, bool]) -> Iterator[str]:
    """llama.cpp marks the start of a word, where BERT marks its continuation."""
    for index, text in enumerate(texts):
        if text.startswith(WORD_START):
            yield text[1:]
        else:
            yield text if index in added or (text.startswith("[") and text.endswith("]")) else f"##{text}"


def _roles(metadata: Metadata, count: int, defaults: Defaults | None) -> dict[str, int]:
    """llama.cpp keeps its default where a key's id is no token."""
    stated = ((role, metadata.integer(PREFIX + key)) for role, key in _ROLE_KEYS)
    assumed = defaults.roles.items() if defaults else ()
    return {role: index for role, index in (*assumed, *stated) if index is not None and 0 <= index < count}


def _normalization(metadata: Metadata, model: str, defaults: Defaults) -> Normalization:
    leading_space = _flag(metadata, "add_space_prefix", defaults.leading_space)
    if model == "llama":
        return Normalization(leading_space)
    if model == "bert":
        lowercase = _flag(metadata, "normalizer.lowercase", default=True)
        return Normalization(lowercase=lowercase, strips_accents=_flag(metadata, "normalizer.strip_accents", lowercase))
    if model == "t5":
        joins = _flag(metadata, "remove_extra_whitespaces", default=False)  # which also marks the first word
        table = metadata.numbers(PREFIX + "precompiled_charsmap")
        return Normalization(leading_space or joins, joins, character_map=b"" if table is None else table.tobytes())
    return Normalization(leading_space=None if defaults.is_byte_level else False)


def _if_added(roles: Mapping[str, int], role: str, is_added: bool) -> tuple[Token, ...]:
    return (roles.get(role, role),) if is_added else ()


def _framings(
    metadata: Metadata, algorithm: Algorithm | None, roles: Mapping[str, int], defaults: Defaults
) -> list[Framing]:
    if algorithm is Algorithm.WORDPIECE:  # whatever the flags say
        return [Framing(_if_added(roles, "bos_token", True), _if_added(roles, "sep_token", True))]
    before = _if_added(roles, "bos_token", defaults.forces_bos or _flag(metadata, "add_bos_token", defaults.adds_bos))
    after = _if_added(roles, "eos_token", _flag(metadata, "add_eos_token", defaults.adds_eos))
    # Where no file could do without BOS, its chat template writes that token instead.
    return [Framing(before, after), Framing((), after)] if defaults.forces_bos else [Framing(before, after)]


def _pair(
    metadata: Metadata, algorithm: Algorithm | None, roles: Mapping[str, int], defaults: Defaults
) -> list[Token | None]:
    """Join a query and a passage as llama-server does for a reranker without a template of that name."""
    is_reranker = metadata.integer(f"{metadata.architecture}.pooling_type") == _RANK_POOLING
    is_classifier = f"{metadata.architecture}.classifier.output_labels" in metadata
    if not (is_reranker or is_classifier) or template_key("rerank") in metadata:
        return []
    closing = "eos_token" if "eos_token" in roles else "sep_token"
    start = _if_added(roles, "bos_token", _flag(metadata, "add_bos_token", defaults.adds_bos))
    end = _if_added(roles, closing, _flag(metadata, "add_eos_token", defaults.adds_eos))
    between = _if_added(roles, "sep_token", _flag(metadata, "add_sep_token", algorithm is Algorithm.WORDPIECE))
    return [*start, None, *end, *between, None, *end]
