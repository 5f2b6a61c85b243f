"""What transformers builds differently from two config.json files, and how much that matters."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from validator.architectures.config import Setting
from validator.loaders import transformers
from validator.report import Severity
from validator.rules import auxiliary as rules
from validator.rules.settings import LOADER_VERSIONS_DISAGREE, SETTING_NOT_ACCOUNTED_FOR
from validator.steps.side_files.config_settings import TIED, TOKEN_IDS, ConfigSettings
from validator.steps.side_files.differences import (
    QUANTIZER_STAMPS,
    Change,
    Difference,
    quote,
    setting_differences,
)
from validator.steps.side_files.folder import CONFIG, JsonObject
from validator.system.documents import as_object

# How the model is stored, loaded or trained. None of these changes what it computes at inference.
_WITHOUT_EFFECT = frozenset(
    {"dtype", "torch_dtype", "use_cache", "attn_implementation", "_attn_implementation", "gradient_checkpointing"}
    | {"initializer_range", "pretraining_tp", "transformers.js_config", "unsloth_version", "unsloth_fixed"}
    | {"output_attentions", "output_hidden_states", "return_dict", "torchscript", "export_model_type"}
    | {"chunk_size_feed_forward", "num_logits_to_keep", "_num_labels", "num_labels", "model_name"}
    | QUANTIZER_STAMPS
)
_FOR_TRAINING = re.compile(
    r"dropout|pdrop|layerdrop|drop_path|loss|router_logits|jitter|initializer|^summary_|^time_step_(m|f|s|i)"
)
# Tools change these on purpose: a pad token for batched calibration, the class that an export wraps.
_ADJUSTED_BY_TOOLS = frozenset(
    {"pad_token_id", "architectures", "auto_map", "is_encoder_decoder", "label2id", "problem_type"}
)
# Any model's code reads these, so it matters if one is lost even where its default is not known.
_ALWAYS_READ = frozenset(
    {"model_type", "hidden_act", "hidden_activation", "rope_theta", "rope_scaling"}
    | {spelling for setting in Setting for spelling in setting.value}
)


def config_changes(
    source: JsonObject, copy: JsonObject, ignored: Collection[str] = (), *, needs_tied_head: bool = False
) -> Iterator[Change]:
    """Compare two config.json files by their effective settings. Keys named in `ignored` are left out at any depth.

    `needs_tied_head`: the model has an output head, and stores none.
    """
    # Under another class every default differs, which says no more than that the class does.
    kinds = [transformers.current_model_type(values.get("model_type")) for values in (source, copy)]
    before, after = (ConfigSettings(values, kinds[0] if kinds[0] == kinds[1] else None) for values in (source, copy))
    left_out = _WITHOUT_EFFECT.union(ignored, transformers.generation_defaults())
    yield from _Comparison(before, after, left_out, needs_tied_head).changes()


@dataclass(frozen=True)
class _Comparison:
    source: ConfigSettings
    copy: ConfigSettings
    ignored: frozenset[str]
    needs_tied_head: bool
    path: tuple[str, ...] = ()
    imposed: frozenset[str] = frozenset()
    """The keys that the enclosing config overwrites."""

    def changes(self) -> Iterator[Change]:
        found: dict[tuple[str | int, ...], Difference] = {}
        for as_newest in (True, False):
            before, after = (side.effective(as_newest=as_newest) for side in (self.source, self.copy))
            for each in setting_differences(before, after):
                found.setdefault(tuple(each.keys), each)  # of a list by layer, the first item that differs
        left_out = self.ignored | self.imposed
        counted = [each for each in found.values() if left_out.isdisjoint(each.keys)]
        stated = [self._judged(each) for each in counted if self._is_stated(each.keys[0])]
        yield from stated
        # A default that follows another key differs whenever that key does, so it is said only if nothing else is.
        if all(change.severity is not Severity.ERROR for change in stated):
            yield from (self._judged(each) for each in counted if not self._is_stated(each.keys[0]))
        yield from self._older_defaults()
        yield from self._nested()

    def _is_stated(self, key: str) -> bool:
        return key.startswith("rope_") or self.source.is_stated(key) or self.copy.is_stated(key)

    def _nested(self) -> Iterator[Change]:
        for name, usual_type in self.source.parts.items():
            files = [as_object(side.stated.get(name)) for side in (self.source, self.copy)]
            if files[0] != files[1] and name not in self.ignored and len(self.path) < transformers.MAX_NESTING:
                kinds = [transformers.part_type(file, self.source.model_type, usual_type) for file in files]
                classes = self.source.classes
                given = {key: value for known in classes for key, value in known.part_defaults.get(name, {}).items()}
                imposed = frozenset(key for known in classes for part, key in known.imposed if part == name)
                source, copy = (
                    ConfigSettings({**given, **file, "model_type": kind}, kinds[0])
                    for file, kind in zip(files, kinds, strict=True)
                )
                yield from replace(
                    self, source=source, copy=copy, needs_tied_head=False, path=(*self.path, name), imposed=imposed
                ).changes()

    def _message(self, found: Difference) -> str:
        key = found.keys[0]
        whole = replace(found, path=(*self.path, *found.path))
        if key.startswith("rope_") or isinstance(found.source, list) or isinstance(found.copy, list):
            return str(whole)
        now = quote(found.copy) if self.copy.is_stated(key) or found.is_lost else f"absent, so {quote(found.copy)}"
        was = "" if self.source.is_stated(key) or found.is_added else " by default"
        return f"{whole.where} is {now}, but {quote(found.source)}{was} in the source"

    def _judged(self, found: Difference) -> Change:
        key, message = found.keys[0], self._message(found)
        if key == TIED and self.copy.classes and self.copy.classes[0].ties == "always":
            newest, older = transformers.versions()
            message += f"; transformers {newest} ties this model's head whatever the key says, and {older} obeys it"
            return Change(LOADER_VERSIONS_DISAGREE, CONFIG, message, Severity.WARNING)
        if self._only_allows_longer_texts(found):
            message += "; no output changes, but longer texts than the source's are now let in"
            return Change(rules.CONFIG_CHANGED, CONFIG, message, Severity.WARNING)
        severity = self._severity(key, found)
        if severity is None:
            return Change(SETTING_NOT_ACCOUNTED_FOR, CONFIG, f"{message}; its default is not known", Severity.WARNING)
        if key == TIED and severity is Severity.ERROR and found.copy is not True:
            message += "; no output head is stored, so transformers makes up a random one"
        elif self.copy.is_read(key) is False and key not in _ADJUSTED_BY_TOOLS:
            message += "; transformers does not read it"
        return Change(rules.CONFIG_CHANGED, CONFIG, message, severity)

    def _severity(self, key: str, found: Difference) -> Severity | None:
        """None if the difference is not accounted for."""
        is_on_both_sides = self.source.is_stated(key) and self.copy.is_stated(key)
        if key == TIED and found.copy is not True:  # a head that is stored is judged with the weights
            return Severity.ERROR if self.needs_tied_head and found.source is True else Severity.NOTE
        if key == "pad_token_id" and self._pads_outside_vocabulary(found):
            return Severity.ERROR
        if key == "is_decoder" and not any(key in known.defaults for known in self.copy.classes):
            return Severity.NOTE  # version 4 gave it to every class
        if not _ADJUSTED_BY_TOOLS.isdisjoint(found.keys) or _FOR_TRAINING.search(found.keys[-1]):
            return Severity.WARNING if is_on_both_sides and not (found.is_added or found.is_lost) else Severity.NOTE
        # The tokenizer and generation_config.json have these too, and outweigh the class's default.
        if key in TOKEN_IDS and not is_on_both_sides:
            return Severity.WARNING if self.source.is_stated(key) else Severity.NOTE
        if self.copy.is_read(key) is False:
            return Severity.WARNING if is_on_both_sides else Severity.NOTE
        if key == "sliding_window" and self.source.window == self.copy.window:  # only the context moved past it
            return Severity.NOTE
        if key.startswith("rope_") and self.copy.classes:
            return _rope_severity(found, self.copy.classes[-1].rope_optional)
        is_computed = (found.is_added or found.is_lost) and any(key in known.computed for known in self.copy.classes)
        may_be_auto = not self.copy.classes or any(known.defaults.get(key) == "auto" for known in self.copy.classes)
        # The class works it out, and saves the result.
        if is_computed or (may_be_auto and "auto" in (found.source, found.copy)):
            return Severity.NOTE
        if is_on_both_sides and len(found.keys) == 1:
            return Severity.ERROR
        if (found.is_lost or (found.is_added and self.copy.classes)) and not _ALWAYS_READ.isdisjoint(found.keys[-2:]):
            return Severity.ERROR
        has_default = any(key in known.defaults for known in self.copy.classes)
        if (found.is_added or found.is_lost) and not has_default:
            is_switched_off = not (found.copy if found.is_added else found.source) and bool(self.copy.is_read(key))
            return Severity.NOTE if is_switched_off else None
        return None if self.source.unfollowed != self.copy.unfollowed and not is_on_both_sides else Severity.ERROR

    def _only_allows_longer_texts(self, found: Difference) -> bool:
        """A shorter context does harm: `generate` refuses a prompt that is longer, unless it is given a length."""
        has_grown = isinstance(found.source, int) and isinstance(found.copy, int) and found.copy > found.source
        is_context = found.keys == ["max_position_embeddings"]
        return is_context and has_grown and self.source.ignores_context and self.copy.ignores_context

    def _pads_outside_vocabulary(self, found: Difference) -> bool:
        """torch refuses to build an embedding whose padding row it lacks."""
        size = self.copy.stated.get("vocab_size")
        was, now = (
            isinstance(pad, int) and isinstance(size, int) and pad >= size for pad in (found.source, found.copy)
        )
        return now and not was

    def _older_defaults(self) -> Iterator[Change]:
        """Report a key that was left out as the default, which it is not in the older version."""
        newest, older = transformers.versions()
        values = self.copy.effective(as_newest=True)
        for key, default in transformers.older_defaults(str(self.copy.model_type)).items():
            is_left_out = self.source.is_stated(key) and not self.copy.is_stated(key)
            value = self.source.stated.get(key)
            if is_left_out and value == values.get(key) and not _FOR_TRAINING.search(key):
                message = f"{key} is absent, so {quote(value)} in transformers {newest} and {quote(default)} in {older}"
                yield Change(LOADER_VERSIONS_DISAGREE, CONFIG, message, Severity.WARNING)


# What the rotary functions take for an absent parameter.
_ROPE_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def _rope_severity(found: Difference, optional: JsonObject) -> Severity:
    if found.keys[-1] == "mrope_interleaved":  # transformers' classes each have one layout; other runtimes read this
        return Severity.WARNING
    given = found.copy if found.is_added else found.source
    if (found.is_added or found.is_lost) and optional.get(found.keys[-1]) == given:
        return Severity.WARNING if found.is_lost else Severity.NOTE  # version 4 has no such default for every class
    is_default = (found.is_added or found.is_lost) and _ROPE_DEFAULTS.get(found.keys[-1]) == given
    return Severity.NOTE if is_default else Severity.ERROR
