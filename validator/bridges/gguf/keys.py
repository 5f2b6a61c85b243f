"""A GGUF model's keys against the checkpoint: each by the value that llama.cpp takes, stored or not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from validator.bridges.gguf.fixed import compare_fixed
from validator.bridges.gguf.heads import expected_pooling
from validator.bridges.gguf.hyperparameters import IGNORED_SETTINGS, expected
from validator.bridges.gguf.source_settings import AnyOf, NoSetting, SourceSettings, Untraced
from validator.formats.gguf.checks.effects import (
    PADDED,
    Effect,
    described,
    effect_of,
    is_padded,
    only_older,
    same_value,
)
from validator.formats.gguf.checks.keys import full_name, loadings, shown
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.loaders.llama_cpp import Key, Loading, is_known_key
from validator.report import Finding, Severity
from validator.rules.conversion import HYPERPARAMETER_CHANGED
from validator.rules.settings import SETTING_NOT_ACCOUNTED_FOR
from validator.steps.side_files.folder import SideFiles

# A config has no setting for these unless it spells one of the usual ways, whoever wrote its model's code.
_ALWAYS_SPELT_ALIKE = ("rope.scaling.original_context_length", "final_logit_softcapping", "attn_logit_softcapping")


@dataclass(frozen=True)
class _Wanted:
    value: Any
    """None if the key should be absent."""
    origin: str

    def __str__(self) -> str:
        if self.value is None:
            return f"the checkpoint asks for no such key{f' ({self.origin})' if self.origin else ''}"
        return f"the checkpoint asks for {shown(self.value)}{f' ({self.origin})' if self.origin else ''}"


def compare_keys(model: GgufModel, checkpoint: Checkpoint, files: SideFiles, *, is_followed: bool) -> Iterator[Finding]:
    """Report each key that is wrong or not accounted for. `is_followed`: the architecture's converter is known."""
    metadata = model.metadata
    actual = loadings(model)
    if metadata is None or not actual:
        return
    architecture = metadata.architecture or ""
    file = actual[0]
    source = SourceSettings(checkpoint.config, checkpoint.tensors, file)
    # The table is held to the converter for every architecture that both llama.cpp and transformers have.
    is_followed = is_followed or (source.has_class and bool(file.loader.tensors))
    yield from compare_fixed(architecture, source)
    differing: dict[str, _Wanted] = {}
    for name in dict.fromkeys([*file.keys, *(name for loading in actual for name in loading.loader.keys)]):
        source.consulted.clear()
        try:
            allowed = _allowed(architecture, name, source, files)
        except Untraced:
            if reason := _why_open(name, actual):
                subject = full_name(metadata, file.loader, name)
                yield SETTING_NOT_ACCOUNTED_FOR.at(subject, f"{described(name, file)}, and {reason}")
            continue
        if not any(_stands_for(name, actual, value) for value in allowed.values):
            differing[name] = _Wanted(allowed.values[0], source.origin)

    right = {**file.keys, **{name: wanted.value for name, wanted in differing.items()}}
    wanted_loadings = [
        each.with_keys({key: value for key, value in right.items() if value is not None}) for each in actual
    ]
    ignored = IGNORED_SETTINGS.get(architecture, {})
    for name, wanted in differing.items():
        subject = full_name(metadata, file.loader, name)
        message = f"{described(name, file)}, but {wanted}"
        effect = effect_of(name, actual, wanted_loadings)
        # Of an architecture that llama.cpp has yet to learn, any key may be read.
        is_open = effect is Effect.UNREAD and not file.loader.tensors and name in file.keys and wanted.value is not None
        if effect is Effect.OLDER_ONLY:
            message += f"; {only_older(actual)}"
        elif effect is not Effect.CHANGES and not is_open:
            continue
        if is_padded(name, file, wanted_loadings[0]):
            yield HYPERPARAMETER_CHANGED.at(subject, f"{message}; {PADDED}", severity=Severity.NOTE)
        elif not is_followed:
            yield SETTING_NOT_ACCOUNTED_FOR.at(subject, f"{message}, unless its converter works the key out otherwise")
        elif name in ignored and same_value(file.keys.get(name), ignored[name]):
            hint = "The converter ignores this setting. Set the key in the file, or pass it with --override-kv."
            yield HYPERPARAMETER_CHANGED.at(subject, message, hint, Severity.WARNING)
        else:
            yield HYPERPARAMETER_CHANGED.at(subject, message)


def _stands_for(name: str, versions: list[Loading], value: Any) -> bool:
    """Tell whether a key has this value. One that changes nothing stands for None."""
    return same_value(versions[0].keys.get(name), value) or (value is None and _is_idle(name, versions))


def _is_idle(name: str, versions: list[Loading]) -> bool:
    """A default that is written out need not be idle: a window of 0 switches Llama 4's chunks off."""
    without = [each.with_keys({key: value for key, value in each.keys.items() if key != name}) for each in versions]
    return effect_of(name, versions, without) is Effect.NONE


def _allowed(architecture: str, name: str, source: SourceSettings, files: SideFiles) -> AnyOf:
    if name == "pooling_type":
        return expected_pooling(files, source)
    key = source.file.loader.keys.get(name, Key(forms=("one", "list")))
    try:
        allowed = expected(architecture, name, source)
    except NoSetting:
        # A model with code of its own may spell the setting in any way, and a key that is required or that
        # the tensors bear out has one somewhere.
        is_required = source.file.holds(key.required)
        is_borne_out = name in source.file.keys and _sizes_a_tensor(name, source.file)
        if is_required or is_borne_out or not (source.has_class or name in _ALWAYS_SPELT_ALIKE):
            raise Untraced from None
        return AnyOf((None,))
    # A setting that the key cannot hold is not the one that the converter copied.
    usual = allowed.values[0]
    if (isinstance(usual, list) and "list" not in key.forms) or (
        isinstance(usual, str) and key.type not in (None, "STRING")
    ):
        raise Untraced
    return allowed


def _why_open(name: str, versions: list[Loading]) -> str | None:
    """Say why a key that cannot be traced to the checkpoint leaves a doubt; None if it leaves none."""
    file = versions[0]
    if name not in file.keys:
        return None
    if not is_known_key(name) and name not in file.loader.keys:
        return "llama.cpp has no key of this name"
    if file.loader.tensors and not any(loading.reads(name) for loading in versions):
        return None
    if _is_idle(name, versions) or _sizes_a_tensor(name, file):
        return None
    return "it is not known which setting of the checkpoint it stands for"


def _sizes_a_tensor(name: str, file: Loading) -> bool:
    """llama.cpp holds such a key to the tensors, and the weights step holds those to the checkpoint."""
    rules = {rule.name: (rule, layer) for tensor, rule, layer, _ in file.asked_tensors() if tensor in file.tensors}
    sizes = {(size, layer) for rule, layer in rules.values() for size in (rule.when, *rule.shape) if name in str(size)}
    return any(name in file.keys_behind(size, layer) for size, layer in sizes)
