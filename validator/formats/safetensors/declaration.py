"""Where a checkpoint says how it was quantized: config.json, a side file, the header, and recipe.yaml."""

from __future__ import annotations

from validator.formats.safetensors.config import ConfigError, Section, shown
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.recipe import RECIPE_FILE
from validator.formats.safetensors.schemes import comfy
from validator.formats.safetensors.schemes.base import Method
from validator.formats.safetensors.schemes.methods import method_of
from validator.system import limits
from validator.system.documents import parse_object, read_bytes, read_object
from validator.system.errors import ReadError

# Where tools declare their quantization outside config.json, and the method that each implies.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quanto_qmap.json": "quanto",
    "quantization_map.json": "quanto",
}


def declared_method(checkpoint: Checkpoint) -> tuple[Method | None, str]:
    """Find the method, and the file that declares it."""
    if checkpoint.is_decoded:
        return None, names.CONFIG
    declaration = checkpoint.declaration
    if isinstance(declaration, dict):
        is_mlx = isinstance(checkpoint.config.get("quantization"), dict)
        return method_of(Section(declaration), "mlx" if is_mlx else None), names.CONFIG
    if declaration is not None:
        raise ConfigError("quantization_config", f"it is {shown(declaration)}, but must be an object")
    for name, method in SIDE_FILES.items():
        if name in checkpoint.file_names and checkpoint.is_quantized:
            try:
                config = read_object(checkpoint.folder / name, checkpoint.workspace)
            except ReadError as error:
                raise ConfigError(name, error.message) from None
            return method_of(Section(config, name), method), name
    return _comfy(checkpoint), names.CONFIG


def _comfy(checkpoint: Checkpoint) -> Method | None:
    if text := checkpoint.metadata.get(comfy.METADATA_KEY):
        try:
            return comfy.Comfy(Section(parse_object(text, "its text"), comfy.METADATA_KEY))
        except ReadError as error:
            raise ConfigError(comfy.METADATA_KEY, error.message) from None
    is_marked = any(name.endswith((comfy.OLDER_MARK, comfy.LAYER_MARK)) for name in checkpoint.tensors)
    return comfy.Comfy(Section({})) if is_marked else None


def recipe_text(checkpoint: Checkpoint) -> str | None:
    """Read recipe.yaml. Without it, nothing is assumed about the rounding."""
    if RECIPE_FILE not in checkpoint.file_names:
        return None
    try:
        data = read_bytes(checkpoint.folder / RECIPE_FILE, checkpoint.workspace, limits.MAX_CONFIG_BYTES)
    except ReadError:
        return None
    return data.decode(errors="replace")
