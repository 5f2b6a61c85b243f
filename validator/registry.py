"""Every format, bridge and step. The engine and the planner know them only through these tables."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any

from validator.bridges import Bridge
from validator.bridges.gguf.bridge import CHECKPOINT_TO_GGUF
from validator.bridges.onnx.bridge import CHECKPOINT_TO_ONNX
from validator.formats import Format
from validator.formats.gguf.format import GGUF
from validator.formats.onnx.format import ONNX
from validator.formats.safetensors.format import SAFETENSORS
from validator.job import Model
from validator.report import StepName
from validator.settings import Settings
from validator.steps import Step
from validator.system.errors import ReadError
from validator.system.files import open_model_file

# The first format that recognizes a path gets it.
FORMATS: tuple[Format[Any], ...] = (
    GGUF,
    SAFETENSORS,
    ONNX,
)

BRIDGES: tuple[Bridge[Any, Any], ...] = (
    CHECKPOINT_TO_GGUF,
    CHECKPOINT_TO_ONNX,
)

# In the order in which they run.
STEPS = (
    Step(StepName.INTEGRITY, covers_float_models=True),
    Step(StepName.FUZZY),
    Step(StepName.AUXILIARY),
    Step(StepName.METADATA, needs_source=True),
    Step(StepName.MD5, needs_source=True, is_requested=lambda settings: settings.quant_config.has_rules),
    Step(StepName.INVARIANTS),
    Step(StepName.WEIGHTS, needs_source=True, is_essential=True, bounds=Settings.weight_bounds),
    Step(StepName.GRAPH, needs_source=True),
    Step(
        StepName.TARGET,
        is_requested=lambda settings: bool(settings.targets),
        unless_requested="no runtime was named (--target)",
    ),
    Step(
        StepName.OUTPUTS,
        needs_source=True,
        bounds=lambda settings: settings.run.output_bounds(),
        is_requested=lambda settings: settings.run.enabled,
        unless_requested="running the models was not asked for (--run)",
    ),
)

# Enough for any format's magic number.
HEAD_BYTES = 16


def format_of(path: Path, workspace: Path = Path()) -> Format[Any]:
    """Tell a model's format from its name and its first bytes, or raise ReadError."""
    head = b""
    if not path.is_dir():
        with closing(open_model_file(path, workspace)) as file:
            head = file.read(0, min(HEAD_BYTES, file.size))
    return next(format for format in FORMATS if format.recognizes(path, head))


def bridge_between(quantized: Format[Any], source: Format[Any]) -> Bridge[Any, Any] | None:
    return next((bridge for bridge in BRIDGES if bridge.quantized is quantized and bridge.source is source), None)


def open_model(path: Path, workspace: Path = Path()) -> Model:
    """Open a model of any format without reading its weights, or raise ReadError."""
    model: Model = format_of(path, workspace).open(path, workspace)
    return model


def data_paths_of(path: Path, workspace: Path) -> tuple[Path, ...] | None:
    """List the further files that a model refers to, or give None if it cannot be read."""
    try:
        with closing(open_model(path, workspace)) as model:
            return tuple(model.data_paths)
    except ReadError:
        return None
