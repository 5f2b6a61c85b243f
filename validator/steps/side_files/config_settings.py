"""One config.json as transformers reads it, in a spelling that does not depend on the version that saved it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from validator.architectures.config import ModelConfig, Setting
from validator.loaders import transformers
from validator.loaders.transformers import ROPE, TEXT, ConfigClass, config_class, effective_config, part_type
from validator.steps.side_files.folder import JsonObject
from validator.system.documents import as_list, as_object

TIED = "tie_word_embeddings"
TOKEN_IDS = ("bos_token_id", "eos_token_id")
T5_SCALING = "scale_decoder_outputs"
# Version 4 reads these, and leaves `rope_parameters` unread. Version 5 reads them only in its absence.
_OLDER_ROPE_KEYS = ("rope_theta", "rope_local_base_freq", "partial_rotary_factor")


@dataclass(frozen=True)
class ConfigSettings:
    """A config, or one that is nested in it. The settings of its text model count as its own."""

    file: JsonObject
    model_type: object
    """Whose defaults apply; None for none."""

    @cached_property
    def classes(self) -> list[ConfigClass]:
        """Its own class and its text model's, if transformers has them."""
        own = config_class(self.model_type)
        if own is None:
            return []
        text = config_class(part_type(as_object(self.file.get(TEXT)), self.model_type, own.parts.get(TEXT, "")))
        return [own, text] if text else [own]

    @cached_property
    def stated(self) -> JsonObject:
        return ModelConfig(self.file).values

    @cached_property
    def parts(self) -> Mapping[str, str]:
        """The other configs nested in it, each with its usual model type."""
        return {name: kind for known in self.classes for name, kind in known.parts.items() if name != TEXT}

    @cached_property
    def absorbed(self) -> set[str]:
        """The older keys and other names whose values `effective_config` has put in their present places."""
        formulas = " ".join(formula for known in self.classes for formula in known.derived.values())
        followed = {key for known in self.classes for key in known.legacy if key in formulas}
        return followed.union(*(known.aliases for known in self.classes), *(known.rope_keys for known in self.classes))

    @cached_property
    def unfollowed(self) -> set[str]:
        """The older keys that it states, from which its class works out others in a way that we do not follow."""
        keys = {key for known in self.classes for key in known.legacy} - self.absorbed - {*_OLDER_ROPE_KEYS, TIED}
        return {key for key in keys if self.stated.get(key) is not None}

    @cached_property
    def _known_keys(self) -> set[str]:
        keys = {key for known in self.classes for key in (*known.defaults, *known.derived, *known.optional)}
        rotary = ("rope_theta", "rope_scaling") if ROPE in keys else ()
        return keys.union(transformers.common_defaults(), rotary, (TIED, T5_SCALING, "model_type"))

    def is_stated(self, key: str) -> bool:
        aliases = [alias for known in self.classes for alias, own in known.aliases.items() if own == key]
        return any(name in self.stated for name in (key, *aliases))

    def is_read(self, key: str) -> bool | None:
        """Tell whether the model's code looks at a key; None if that code is not transformers' own."""
        if key in self._known_keys:
            return True
        return None if not self.classes or "auto_map" in self.stated else False

    def effective(self, *, as_newest: bool) -> dict[str, Any]:
        """Give every setting that is stated or has a default, as the newest version reads it or as the older one."""
        flat = ModelConfig(self._filled).values
        left_out = self.absorbed - {*_OLDER_ROPE_KEYS}
        if as_newest and self.classes and ROPE in flat:
            left_out |= {*_OLDER_ROPE_KEYS}
        config = ModelConfig(
            {key: value for key, value in (flat | own_tokens(self.file)).items() if key not in left_out}
        )
        optional = {key: value for known in self.classes for key, value in known.optional.items()}
        values = {**transformers.common_defaults(), **optional, **config.canonical()}
        values["model_type"] = transformers.current_model_type(self.file.get("model_type", self.model_type))
        values |= self._tying(values, as_newest=as_newest) | self._attention(config, values)
        values |= _rotary(flat, values) | _labels(values) | self._dense_size(values)
        elsewhere = {*self.parts, *self.absorbed, *_OLDER_ROPE_KEYS} - {"rope_theta"}
        return {key: _respelt(value) for key, value in values.items() if key not in elsewhere}

    def _tying(self, values: JsonObject, *, as_newest: bool) -> dict[str, Any]:
        # The whole model's word outweighs its text model's, and so does its default.
        is_tied = next((each[TIED] for each in (self.file, self.stated, self._filled, values) if TIED in each), None)
        if any(T5_SCALING in known.computed for known in self.classes):
            # T5's key always switched a scaling too. Version 5 keeps that under a name of its own, and always ties.
            return {TIED: None, T5_SCALING: self.stated.get(T5_SCALING, True) and is_tied is not False}
        ties = self.classes[0].ties if self.classes else None
        if ties == "with_text" and not is_tied:
            is_tied = as_object(self.file.get(TEXT)).get(TIED, self.classes[-1].defaults.get(TIED, False))
        return {TIED: True if ties == "always" and as_newest else is_tied}

    def _dense_size(self, values: JsonObject) -> dict[str, Any]:
        """Qwen's mixtures size only their dense layers by `intermediate_size`, and most have none."""
        is_mixture = any("mlp_only_layers" in known.defaults for known in self.classes)
        has_experts = any(values.get(key) for key in Setting.EXPERTS.value)
        is_all_sparse = values.get("decoder_sparse_step") == 1 and not values.get("mlp_only_layers")
        return {"intermediate_size": None} if is_mixture and has_experts and is_all_sparse else {}

    @property
    def window(self) -> object:
        """The sliding window that it asks for, however long the context is."""
        values = ModelConfig(self._filled).values
        return None if values.get("use_sliding_window") is False else values.get("sliding_window")

    @cached_property
    def _filled(self) -> JsonObject:
        return effective_config({**self.file, "model_type": self.model_type}) if self.classes else self.file

    @property
    def ignores_context(self) -> bool:
        """Its positions are rotary, and their frequencies do not follow `max_position_embeddings`."""
        rope = ModelConfig(self.file).rope
        is_fixed = rope["rope_type"] in ("default", "linear", "llama3", "mrope", "yarn")
        is_rotary = any(ROPE in known.defaults for known in self.classes) and "auto_map" not in self.stated
        return is_rotary and is_fixed and (rope["rope_type"] != "yarn" or rope.get("factor") is not None)

    def _attention(self, config: ModelConfig, values: JsonObject) -> dict[str, Any]:
        """Give what any attention falls back on, whether or not its config class does."""
        window, context = values["sliding_window"], values.get("max_position_embeddings")
        is_switched_off = values.get("use_sliding_window") is False
        hides_nothing = isinstance(window, int) and isinstance(context, int) and window >= context
        has_kinds = any("layer_types" in (*known.defaults, *known.derived) for known in self.classes)
        is_uniform = not has_kinds and all(kind == "full_attention" for kind in as_list(values["layer_types"]))
        return {
            "head_dim": values.get("head_dim") or config.head_size,
            "num_key_value_heads": values.get("num_key_value_heads") or config.kv_heads,
            "sliding_window": None if is_switched_off or hides_nothing else window,
            "max_window_layers": None if is_switched_off else values.get("max_window_layers"),
            "layer_types": None if is_uniform else values["layer_types"],
        }


def own_tokens(config: JsonObject) -> dict[str, Any]:
    """`generate` turns to the text model's tokens only where the whole model names none."""
    return {key: config[key] for key in TOKEN_IDS if config.get(key) is not None}


def _rotary(flat: JsonObject, values: JsonObject) -> dict[str, Any]:
    scaling = dict(values["rope_scaling"])
    if scaling["rope_type"] in ("yarn", "llama3", "longrope"):
        scaling.setdefault("original_max_position_embeddings", values.get("max_position_embeddings"))
    elif scaling["rope_type"] in ("axial", "mrope"):  # other names for the default of a tower and of its text model
        scaling["rope_type"] = "default"
    for key, value in as_object(as_object(flat.get(ROPE)).get("sliding_attention")).items():
        if key != "rope_theta" and value not in ("default", 1):
            scaling[f"sliding_attention.{key}"] = value
    return {"rope_scaling": scaling}


def _labels(values: JsonObject) -> dict[str, Any]:
    """Make one value of each table of labels, so that a change is one difference."""
    labels = as_object(values["id2label"])
    return {
        "id2label": [labels[index] for index in sorted(labels, key=lambda index: (len(index), index))],
        "label2id": str(sorted(as_object(values["label2id"]).items())),
    }


def _respelt(value: Any) -> Any:
    """Follow version 5 in the names of layer types, and version 4 in how it writes infinity."""
    if not isinstance(value, list):
        return value
    items = map(transformers.current_layer_type, value)
    return [float("inf") if item == {"__float__": "Infinity"} else item for item in items]
