"""A checkpoint as the network that transformers runs: its decoded weights, its type, and how it rounds activations."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from validator.formats.safetensors.config import ConfigError
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import layout_of
from validator.formats.safetensors.schemes.base import ActivationFormat
from validator.formats.safetensors.source import float_view
from validator.runners.failures import Blocked
from validator.runners.layered import Network
from validator.runners.rounding import Rounding, StaticRange
from validator.tensors.dtypes import as_float32
from validator.tensors.encoded import Grid
from validator.tensors.tensor import Tensor

# The scale of a block's keys or values, under its present name or under the projection's.
_CACHE_SCALE = re.compile(r"layers\.([0-9]{1,6})\.\w*attn\.(?:([kv])_scale|([kv])_proj\.output_scale)$")
# The places of compressed-tensors' rotations that are folded into the weights. The runtime applies any other.
_FOLDED = ("weight_input", "weight_output")


def float_network(source: Checkpoint, role: str) -> Network:
    """Take a checkpoint whose tensors are floats, to run in float32. Raises Blocked."""
    if not source.config:
        raise Blocked(f"the {role} has no config.json, so transformers cannot run it")
    if source.gap:
        raise Blocked(f"the {role} is incomplete: {source.gap}")
    for tensor in source.tensors.values():
        if tensor.problem:
            raise Blocked(f"{tensor.name} of the {role} cannot be decoded: {tensor.problem.message}")
    return Network(source.config, source.tensors)


def shipped_network(checkpoint: Checkpoint) -> Network:
    """Take a quantized checkpoint as its config declares it. Raises Blocked."""
    if _rotates_at_run_time(checkpoint.declaration):
        raise Blocked("the model rotates its activations as it runs (`transform_config`), which is not simulated")
    network = float_network(float_view(checkpoint), "quantized model")
    try:
        inputs = dict(_input_roundings(checkpoint))
        cache = dict(_cache_roundings(checkpoint))
    except ConfigError as error:
        raise Blocked(f"the rounding of activations cannot be simulated: {error.key}: {error}") from None
    return replace(network, is_float16=_is_float16(checkpoint.config), input_roundings=inputs, cache_roundings=cache)


def _is_float16(config: Mapping[str, Any]) -> bool:
    """bfloat16 has the range of float32, and its rounding is the source's too, so only float16 is simulated."""
    sections = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
    declared = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return next(filter(None, declared), None) in ("float16", "half", "torch.float16")


def _rotates_at_run_time(declaration: object) -> bool:
    match declaration:
        case {"transform_config": {"config_groups": dict(groups)}}:
            uses = [group.get("apply") for group in groups.values() if isinstance(group, dict)]
            places = [use for each in uses if isinstance(each, list) for use in each if isinstance(use, dict)]
            return any(place.get("location") not in _FOLDED for place in places)
    return False


def _input_roundings(checkpoint: Checkpoint) -> Iterator[tuple[str, Rounding]]:
    layout = layout_of(checkpoint)
    for weight, _ in layout.layers:
        module = weight.name.removesuffix(".weight")
        declared = layout.method and layout.method.input_format(module)
        if not declared:
            continue
        static = None
        if global_scale := checkpoint.tensors.get(f"{module}.input_global_scale"):
            static = StaticRange(global_scale.name, 1 / as_float32(global_scale.array()))
        elif declared.group is None:
            static = _static_range(checkpoint.tensors, f"{module}.input_scale")
        yield weight.name, _rounding(declared, static)


def _cache_roundings(checkpoint: Checkpoint) -> Iterator[tuple[tuple[int, str], Rounding]]:
    layout = layout_of(checkpoint)
    for tensor in layout.activation_parameters:
        if layout.method and (found := _CACHE_SCALE.search(tensor.name)):
            static = _static_range(checkpoint.tensors, tensor.name)
            yield (int(found[1]), found[2] or found[3]), _rounding(layout.method.cache_format(), static)


def _static_range(tensors: Mapping[str, Tensor], name: str) -> StaticRange:
    if name not in tensors:
        raise Blocked(f"the quantized model lacks {name}")
    zero = tensors.get(f"{name.removesuffix('scale')}zero_point")
    offset = float(zero.array().flat[0]) if zero and zero.size else 0.0
    return StaticRange(name, as_float32(tensors[name].array()), offset)


def _rounding(declared: ActivationFormat, static: StaticRange | None) -> Rounding:
    return Rounding(Grid(declared.dtype), static, declared.group, declared.scale_type and Grid(declared.scale_type))
