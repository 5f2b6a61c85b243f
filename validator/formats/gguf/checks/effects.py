"""Do two sets of GGUF keys make llama.cpp compute the same? It is the one comparison behind both kinds of source."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any

from validator.formats.gguf.checks.keys import shown
from validator.loaders.formulas import Undetermined
from validator.loaders.llama_cpp import Loading, is_known_key

# A key is stored as float32, and llama.cpp may divide it once more: that is two roundings, with one to spare.
FLOAT32_TOLERANCE = 2**-22
SCALING_TYPE = "rope.scaling.type"
PADDED = "the tensors are that wide, and the weights step judges what was added"


class Effect(Enum):
    """What comes of a key that is not as it should be."""

    UNKNOWN = auto()
    """No version of llama.cpp has a key of this name."""
    UNREAD = auto()
    """llama.cpp does not read it for this model."""
    NONE = auto()
    OLDER_ONLY = auto()
    """The newest version computes the same, and an older one does not."""
    CHANGES = auto()


def effect_of(name: str, actual: Sequence[Loading], wanted: Sequence[Loading]) -> Effect:
    """Judge a key, given the file's keys and those that it should have, each as every version reads them."""
    pairs = list(zip(actual, wanted, strict=True))
    if not any(_is_obeyed(loading, name) for pair in pairs for loading in pair):
        return Effect.UNREAD if is_known_key(name) else Effect.UNKNOWN
    newest, *older = (_changes(name, *pair) for pair in pairs)
    if newest:
        return Effect.CHANGES
    # A value that the newest version finds right is no fault for being spelt in a way that an older one ignores.
    is_respelt = name in actual[0].keys and _is_obeyed(actual[0], name)
    return Effect.OLDER_ONLY if any(older) and not is_respelt else Effect.NONE


def _changes(name: str, ours: Loading, theirs: Loading) -> bool:
    if not (_is_obeyed(ours, name) or _is_obeyed(theirs, name)) or _acts_alike(name, ours, theirs):
        return False
    if name in ours.keys:
        return True
    # A default that follows another key is wrong only if it would be so with that key put right.
    alone = theirs.with_keys({key: value for key, value in theirs.keys.items() if key != name})
    if name in _ONLY_SIZES and ours.loader.tensors:
        return _asked_shapes(alone) != _asked_shapes(theirs)
    return not _acts_alike(name, alone, theirs)


def _asked_shapes(loading: Loading) -> dict[str, list[Any]]:
    """Give the sizes of the tensors asked for. One that is 0 or cannot be worked out is left out."""
    return {
        name: [loading.at(size, layer) for size in rule.shape if loading.holds(size, layer)]
        for name, rule, layer, _ in loading.asked_tensors()
    }


def only_older(versions: Sequence[Loading]) -> str:
    return f"llama.cpp {versions[0].loader.version} computes the same, and {versions[-1].loader.version} does not"


def is_padded(name: str, ours: Loading, theirs: Loading) -> bool:
    """Tell whether a feed-forward size grew, and the tensors with it, as when rows are padded to whole blocks."""
    size, original = ours.keys.get(name), theirs.keys.get(name)
    if not name.endswith("feed_forward_length") or not isinstance(size, int) or not isinstance(original, int):
        return False
    return size > original and any(
        ".ffn_down" in tensor and shape[-1] == size for tensor, shape in ours.tensors.items()
    )


def same_value(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_value, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float) and float in (type(one), type(other)):
        return math.isclose(one, other, rel_tol=FLOAT32_TOLERANCE) or (one != one and other != other)
    return bool(one == other)


def described(name: str, loading: Loading) -> str:
    """Say what a key is, or what llama.cpp takes in its absence."""
    if name in loading.keys:
        return f"it is {shown(loading.keys[name])}"
    key = loading.loader.keys.get(name)
    if key is None or loading.holds(key.required) or loading.holds(key.default) is None:
        return "the key is missing"
    return f"the key is missing, so llama.cpp takes {shown(loading.item(name, 0))}"


def _is_obeyed(loading: Loading, name: str) -> bool:
    # Beside a vocabulary, `vocab_size` only picks the name under which llama.cpp prints the model's size.
    return loading.reads(name) and name != "vocab_size"


def _acts_alike(name: str, ours: Loading, theirs: Loading) -> bool:
    if name in _ONLY_IF and not any(map(_ONLY_IF[name], (ours, theirs))):
        return True
    meaning: Callable[[Loading, str], Any] = _MEANINGS.get(name) or Loading.setting
    try:
        return same_value(meaning(ours, name), meaning(theirs, name))
    except (Undetermined, TypeError, ArithmeticError):  # a key of the wrong type
        return same_value(ours.keys.get(name), theirs.keys.get(name))


# The loader's own code, which the data follows, ends with the settings. These tables say how the graph then uses them.


def _stretch(loading: Loading, name: str = "") -> Any:
    """Give the factor by which positions are stretched. The type `none` switches it off, and 0 stands for 1."""
    factor = loading.keys.get("rope.scaling.factor", loading.keys.get("rope.scale_linear"))
    return 1.0 if loading.keys.get(SCALING_TYPE) == "none" else factor or 1.0


def _is_yarn(loading: Loading) -> bool:
    return loading.keys.get(SCALING_TYPE) == "yarn" and _stretch(loading) != 1


def _has_two_tables(loading: Loading) -> bool:
    return "rope_factors_long.weight" in loading.tensors


def _scaling(loading: Loading, name: str) -> list[Any]:
    """Without a factor the known types all do nothing, unless LongRoPE's tables are loaded only under their type."""
    kind = loading.keys.get(name, "linear")
    loads_by_type = _has_two_tables(loading) and any(
        rule.name == "rope_freqs.weight" for rule in loading.loader.tensors
    )
    is_idle = kind in ("none", "linear", "yarn", "longrope") and _stretch(loading) == 1
    return ["none" if is_idle else kind, loads_by_type and kind == "longrope"]


def _zero_for(usual: Callable[[Loading], Any]) -> Callable[[Loading, str], list[Any]]:
    return lambda loading, name: [value or usual(loading) for value in loading.setting(name)]


def _window(loading: Loading, name: str) -> list[Any]:
    """A window as long as the trained context never hides a token."""
    return [min(value, loading.item("context_length", 0)) for value in loading.setting(name)]


def _for_all(names: Iterable[str], value: Any) -> dict[str, Any]:
    return dict.fromkeys(names, value)


_YARN_KEYS = [f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "log_multiplier", "ext_factor")]
_SCALES = ("expert_weights_scale", "logit_scale", "embedding_scale", "residual_scale", "expert_group_count")
_MEANINGS: dict[str, Callable[[Loading, str], Any]] = {
    SCALING_TYPE: _scaling,
    **_for_all(("rope.scaling.factor", "rope.scale_linear"), _stretch),
    **_for_all(_SCALES, _zero_for(lambda loading: 1)),
    "attention.scale": _zero_for(lambda loading: loading.item("attention.key_length", 0) ** -0.5),
    "embedding_length_out": _zero_for(lambda loading: loading.item("embedding_length", 0)),
    "attention.sliding_window": _window,
    "hidden_activation": lambda loading, name: str(loading.keys.get(name, "gelu")).partition("_")[0],
}
# These decide nothing but which tensors are asked for, and many a model has none of those that they size.
_ONLY_SIZES = (
    "feed_forward_length",
    "expert_shared_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
)
# Keys that llama.cpp reads and then uses only in some models.
_ONLY_IF: dict[str, Callable[[Loading], bool]] = {
    **_for_all(_YARN_KEYS, _is_yarn),
    "rope.scaling.original_context_length": lambda loading: (
        _is_yarn(loading) or _has_two_tables(loading) or bool(loading.keys.get("attention.temperature_scale"))
    ),
    "rope.scaling.finetuned": lambda loading: bool(loading.loader.keys["rope.scaling.finetuned"].sets),
    "classifier.pooling_type": lambda loading: any(tensor.startswith("cls.") for tensor in loading.tensors),
    "expert_group_used_count": lambda loading: bool(loading.holds("expert_group_count > 1")),
}
