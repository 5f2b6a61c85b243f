"""Step 3 for an mmproj file: its keys against the towers' configs and the processor's settings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from validator.architectures.llama_cpp.projectors import (
    ACTIVATION,
    PROJECTORS,
    Key,
    Projector,
    Reader,
    TowerSettings,
)
from validator.bridges.gguf.projector.towers import Towers
from validator.formats.gguf.file.metadata import Metadata
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult
from validator.rules.conversion import HYPERPARAMETER_CHANGED
from validator.rules.settings import SETTING_NOT_ACCOUNTED_FOR
from validator.steps.metadata import metadata_result
from validator.steps.side_files.differences import quote
from validator.steps.side_files.folder import SideFiles
from validator.steps.side_files.processors import image_settings
from validator.system.documents import as_object

# Relative. A key is a float32, which keeps seven digits of a setting.
KEY_TOLERANCE = 1e-6
# For the mean and the deviation of a colour: a tenth of what rounding a pixel to a byte may cost.
PIXEL_TOLERANCE = 0.5 / 255 / 10
# LLaVA's `model_type` goes with any tower, and the others with their own.
_TAKES_ANY_TOWER = "llava"
_IGNORED = "The converter ignores this setting. Set the key in the file yourself."


def run(job: Job[GgufModel, Checkpoint]) -> StepResult:
    metadata = job.quantized.metadata
    assert metadata is not None  # it said that this is a projector
    checkpoint = job.reference
    towers = Towers.of(job.quantized, checkpoint)
    if not towers.known:
        if findings := list(_of_another_model(towers)):
            return metadata_result(job.pair, findings)
        return StepResult.blocked(StepName.METADATA, f"{towers.why_unknown}, so its keys were not compared")
    files = SideFiles(job.settings.source_model_dir or checkpoint.folder, checkpoint.workspace)
    processor = image_settings(files)
    findings = list(_lost_towers(towers))
    for projector in towers.known:
        settings = TowerSettings(towers.config, towers.settings_of(projector), processor)
        findings += _compare(metadata, projector, settings)
    return metadata_result(job.pair, findings)


def _usual_kinds(towers: Towers) -> dict[str, str]:
    """Give the kind of projector that the checkpoint is converted to, for each of its modalities."""
    if (
        towers.model_type == _TAKES_ANY_TOWER
        and as_object(towers.config.get("vision_config")).get("model_type") != "pixtral"
    ):
        return {}
    fitting = {kind: each for kind, each in PROJECTORS.items() if towers.model_type in each.model_types}
    return {each.modality: kind for kind, each in fitting.items() if towers.settings_of(each)}


def _of_another_model(towers: Towers) -> Iterator[Finding]:
    """A kind that is not known may be a later name for the right one, so only a known one proves a fault."""
    usual = _usual_kinds(towers)
    for kind in towers.kinds.values():
        if usual and kind in PROJECTORS and kind not in usual.values():
            wanted = " and ".join(usual.values())
            message = f"it is {quote(kind)}, but the projector of a {towers.model_type} checkpoint is {wanted}"
            hint = "This is another model's mmproj file. Convert the checkpoint with --mmproj."
            yield HYPERPARAMETER_CHANGED.at("clip.projector_type", message, hint)


def _lost_towers(towers: Towers) -> Iterator[Finding]:
    for modality in sorted(_usual_kinds(towers).keys() - towers.kinds.keys()):
        message = f"it is not set, so the checkpoint's {modality} tower is lost unless another file holds it"
        yield HYPERPARAMETER_CHANGED.at(f"clip.has_{modality}_encoder", message, severity=Severity.WARNING)


def _compare(metadata: Metadata, projector: Projector, settings: TowerSettings) -> Iterator[Finding]:
    prefix = f"clip.{projector.modality}."
    keys = projector.all_keys
    for name, key in keys.items():
        if key is None:
            continue
        if name == ACTIVATION:
            yield from _judge("clip.use_gelu", "the activation is", _activation(metadata), key, settings)
        elif (found := _value(metadata, prefix + name)) is not None:
            yield from _judge(prefix + name, "it is", found, key, settings)
        elif key.default is not None:
            yield from _judge(prefix + name, "the file has no such number, which means", key.default, key, settings)
    for subject in metadata:
        if subject.startswith(prefix) and subject.removeprefix(prefix) not in keys:
            yield SETTING_NOT_ACCOUNTED_FOR.at(subject, "it is not known which setting of the checkpoint it stands for")


def _activation(metadata: Metadata) -> str:
    return next((name for name in ("gelu", "silu") if metadata.boolean(f"clip.use_{name}")), "quick_gelu")


def _value(metadata: Metadata, key: str) -> Any:
    """Of a list, llama.cpp reads an item for each of the three colours."""
    numbers = metadata.numbers(key)
    return metadata.number(key) if numbers is None else numbers[:3].tolist()


def _judge(subject: str, lead: str, found: Any, key: Key, settings: TowerSettings) -> Iterator[Finding]:
    wanted = _read(key.wanted, settings)
    is_as_written = key.written is not None and _agree(found, _read(key.written, settings))
    if wanted is None:
        if not is_as_written:
            yield SETTING_NOT_ACCOUNTED_FOR.at(subject, f"{lead} {_shown(found)}, and {key.origin} does not tell")
    elif not _agree(found, wanted):
        message = f"{lead} {_shown(found)}, but {key.origin} asks for {_shown(wanted)}"
        if is_as_written:
            yield HYPERPARAMETER_CHANGED.at(subject, message, _IGNORED, Severity.WARNING)
        else:
            yield HYPERPARAMETER_CHANGED.at(subject, message)


def _read(reader: Reader, settings: TowerSettings) -> Any:
    """Give a text, a number or a list of numbers; None if the checkpoint has no such thing."""
    try:
        value = reader(settings)
        if value is None or isinstance(value, str):
            return value
        return [float(item) for item in value[:3]] if isinstance(value, list) else float(value)
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError):
        return None


def _agree(found: Any, wanted: Any) -> bool:
    if wanted is None or isinstance(found, str) or isinstance(wanted, str):
        return bool(found == wanted)
    slack = PIXEL_TOLERANCE if isinstance(wanted, list) else 0
    return np.shape(found) == np.shape(wanted) and bool(np.allclose(found, wanted, KEY_TOLERANCE, slack))


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return quote(value) if isinstance(value, str) else f"{value:.7g}"
