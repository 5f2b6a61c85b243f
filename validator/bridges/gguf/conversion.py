"""What each tensor of a GGUF file should hold, worked out from the checkpoint. It judges nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from validator.architectures.config import ModelConfig
from validator.bridges import rope
from validator.bridges.gguf.architectures import Architecture
from validator.bridges.gguf.names import place_of, unwrapped
from validator.bridges.gguf.transforms import Transform
from validator.bridges.parameters import OTHER_MODALITY
from validator.tensors.lazy import Array, Joined, Lazy, Shape, Window, whole, with_span
from validator.tensors.tensor import Tensor

# Tensors that a converter joins on request, the parts that it joins, and along which axis.
_FUSIONS = (
    ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
    ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
)


@dataclass(frozen=True)
class Converted:
    sources: tuple[Tensor, ...]
    values: Lazy
    untransformed: Lazy
    """What it would hold had the converter left `transform` out."""
    transform: Transform | None = None
    how: str = ""

    @property
    def source_bytes(self) -> int:
        """A part of a tensor accounts for its own share of it."""
        if self.how == "split":
            return self.sources[0].dtype.nbytes(prod(self.values.shape))
        return sum(source.nbytes for source in self.sources)

    @property
    def source_name(self) -> str:
        first = self.sources[0].name
        return first if len(self.sources) == 1 else f"{first} and {len(self.sources) - 1:,} more"


@dataclass(frozen=True)
class Conversion:
    tensors: dict[str, Converted] = field(default_factory=dict)
    """By GGUF name, whether or not the file has them."""
    dropped: list[Tensor] = field(default_factory=list)
    """Those that the converter leaves out on purpose."""
    unplaced: list[Tensor] = field(default_factory=list)
    """Those for which no GGUF tensor is known."""


def convert(
    parameters: Mapping[str, Tensor],
    config: ModelConfig,
    name: str,
    architecture: Architecture,
    stored: Mapping[str, Shape],
) -> Conversion:
    """Follow the converter. `stored` are the file's shapes, which show what it was asked to fuse."""
    conversion = Conversion()
    stacks: dict[str, dict[int, Tensor]] = {}
    for tensor in parameters.values():
        spelling = unwrapped(tensor.name, architecture.renames)
        if _is_dropped(spelling, architecture):
            conversion.dropped.append(tensor)
        elif (place := place_of(spelling, name)) is None:
            conversion.unplaced.append(tensor)
        elif place.position is not None:
            stacks.setdefault(place.name, {})[place.position] = tensor
        elif place.name in conversion.tensors:
            is_second_copy = tensor.same_bytes(conversion.tensors[place.name].sources[0])
            (conversion.dropped if is_second_copy else conversion.unplaced).append(tensor)
        elif converted := _transformed(tensor, architecture.transforms, config):
            conversion.tensors[place.name] = converted
        else:
            conversion.unplaced.append(tensor)
    for target, parts in stacks.items():
        if stacked := _stacked(parts):
            conversion.tensors[target] = stacked
        else:
            conversion.unplaced.extend(parts.values())
    _fuse_as_stored(conversion.tensors, stored)
    return conversion


def _is_dropped(spelling: str, architecture: Architecture) -> bool:
    """Vision and audio towers go into a file of their own."""
    if OTHER_MODALITY.search(spelling):
        return True
    return architecture.dropped is not None and re.match(architecture.dropped, spelling) is not None


def _transformed(tensor: Tensor, transforms: Sequence[Transform], config: ModelConfig) -> Converted | None:
    transform = next((each for each in transforms if re.search(each.applies_to, tensor.name)), None)
    if transform is None or not tensor.shape:
        return Converted((tensor,), tensor, tensor)
    values = transform.apply(tensor, config)
    if values is None:
        return None
    if values is tensor:
        return Converted((tensor,), tensor, tensor)
    return Converted((tensor,), values, tensor, transform, transform.how)


def _stacked(parts: Mapping[int, Tensor]) -> Converted | None:
    if sorted(parts) != list(range(len(parts))) or len({part.shape for part in parts.values()}) != 1:
        return None
    ordered = tuple(parts[position] for position in range(len(parts)))
    values = Joined([part.reshaped((1, *part.shape)) for part in ordered], 0)
    return Converted(ordered, values, values, how="stacked")


def _fuse_as_stored(tensors: dict[str, Converted], stored: Mapping[str, Shape]) -> None:
    """Join what the file has in one tensor, and split what it has in several."""
    for fused_kind, part_kinds, axis in _FUSIONS:
        for fused in [name for name in {**stored, **tensors} if f".{fused_kind}." in name]:
            names = [fused.replace(fused_kind, kind) for kind in part_kinds]
            if fused not in tensors:
                _join(tensors, fused, names, axis)
            elif fused not in stored:
                _split(tensors, fused, names, stored, axis)


def _join(tensors: dict[str, Converted], fused: str, names: list[str], axis: int) -> None:
    if _can_join([tensors.get(name) for name in names], axis):
        tensors[fused] = _joined([tensors.pop(name) for name in names], axis)


def _can_join(parts: Sequence[Converted | None], axis: int) -> bool:
    shapes = [part.values.shape for part in parts if part and len(part.values.shape) > axis]
    return len(shapes) == len(parts) and len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) == 1


def _joined(parts: Sequence[Converted], axis: int) -> Converted:
    return Converted(
        sources=tuple(source for part in parts for source in part.sources),
        values=Joined([part.values for part in parts], axis),
        untransformed=Joined([part.untransformed for part in parts], axis),
        transform=parts[0].transform,
        how="merged",
    )


def _split(tensors: dict[str, Converted], fused: str, names: list[str], stored: Mapping[str, Shape], axis: int) -> None:
    shapes = {name: stored.get(name, ()) for name in names}
    values = tensors[fused].values
    if any(len(shape) != len(values.shape) or len(shape) <= axis for shape in shapes.values()):
        return
    if sum(shape[axis] for shape in shapes.values()) != values.shape[axis]:
        return
    sources = tensors.pop(fused).sources
    start = 0
    for name, shape in shapes.items():
        part = Window(values, with_span(whole(values.shape), axis, start, start + shape[axis]))
        tensors[name] = Converted(sources, part, part, how="split")
        start += shape[axis]


def first_rows(converted: Converted, count: int) -> Converted:
    """Cut off the rows with which an embedding is padded."""
    values = Window(converted.values, with_span(whole(converted.values.shape), 0, 0, count))
    return replace(converted, values=values, untransformed=values, how="cut")


def rope_tensors(config: ModelConfig) -> Iterator[tuple[str, Array]]:
    """Yield the divisors of the rotary frequencies that llama.cpp reads from tensors."""
    frequencies = rope.unscaled_frequencies(config)
    if config.rope["rope_type"] == "llama3" and frequencies is not None:
        yield "rope_freqs.weight", rope.llama3_divisors(config, frequencies).astype(np.float32)
    for length in ("long", "short"):
        divisors = rope.longrope_divisors(config, f"{length}_factor")
        if divisors is not None:
            yield f"rope_factors_{length}.weight", divisors.astype(np.float32)
