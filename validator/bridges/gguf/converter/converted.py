"""What one tensor of a GGUF file should hold, and how that is made of the checkpoint's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from validator.architectures.config import ModelConfig
from validator.architectures.llama_cpp.operations import span
from validator.architectures.llama_cpp.transforms import Transform
from validator.formats.gguf.expected import Expectation
from validator.tensors.lazy import Array, InMemory, Joined, Lazy
from validator.tensors.tensor import Tensor

# What `arrange` gives where the converter adds values of its own.
NO_SOURCE = -1

Supply = Callable[[Tensor], Lazy]
"""Gives an array of the shape of each of the checkpoint's tensors, to stand in for it."""


@dataclass(slots=True, eq=False, kw_only=True)
class Converted(Expectation):
    untransformed: Lazy
    """What it would hold had the converter left `transform` out."""
    arrange: Callable[[Supply], Lazy]
    """Moves other arrays as the converter moves the sources, without its arithmetic."""
    transform: Transform | None = None
    """The last one."""
    arithmetic: Transform | None = None

    @classmethod
    def copy_of(cls, tensor: Tensor) -> Converted:
        return cls(tensor.name, tensor, (tensor,), untransformed=tensor, arrange=lambda supply: supply(tensor))

    @classmethod
    def stack_of(cls, tensors: Sequence[Tensor]) -> Converted:
        def arrange(supply: Supply) -> Lazy:
            return Joined([supply(tensor).reshaped((1, *tensor.shape)) for tensor in tensors], 0)

        values = arrange(lambda tensor: tensor)
        return cls(_shared_name(tensors), values, tuple(tensors), "stacked", untransformed=values, arrange=arrange)

    @classmethod
    def join_of(cls, parts: Sequence[Converted], axis: int) -> Converted:
        sources = tuple(dict.fromkeys(source for part in parts for source in part.sources))
        return cls(
            name=_shared_name(sources),
            sources=sources,
            values=Joined([part.values for part in parts], axis),
            untransformed=Joined([part.untransformed for part in parts], axis),
            arrange=lambda supply: Joined([part.arrange(supply) for part in parts], axis),
            transform=parts[0].transform,
            how="merged",
        )

    def moved(self, move: Callable[[Lazy], Lazy | None], how: str) -> Converted | None:
        """Rearrange it. `move` goes by the shape alone, and gives None if that does not fit."""
        values = move(self.values)
        if values is None:
            return None

        def arrange(supply: Supply) -> Lazy:
            arranged = move(self.arrange(supply))
            assert arranged is not None
            return arranged

        return replace(self, values=values, untransformed=move(self.untransformed) or values, arrange=arrange, how=how)

    def with_rows(self, rows: int) -> Converted:
        """Cut off the last rows, or add rows of zeros."""

        def resize(values: Lazy, filler: Array) -> Lazy:
            missing = rows - values.shape[0]
            if missing <= 0:
                return span(values, 0, 0, rows)
            return Joined([values, InMemory(filler, (missing, *values.shape[1:]))], 0)

        values = resize(self.values, np.zeros((), np.float32))

        def arrange(supply: Supply) -> Lazy:
            return resize(self.arrange(supply), np.array(NO_SOURCE))

        return replace(self, values=values, untransformed=values, arrange=arrange, how="cut")

    def transformed(self, transform: Transform, config: ModelConfig) -> Converted | None:
        if transform.computes:
            values = transform.apply(self.values, config)
            result = replace(self, values=values, arithmetic=transform, how=transform.how) if values else None
        else:
            result = self.moved(lambda values: transform.apply(values, config), transform.how)
        if result is None:
            return None
        if result.values is self.values:
            return self
        if result.values.shape != self.values.shape:  # then its omission shows in the shape
            return replace(result, untransformed=result.values, transform=transform)
        return replace(result, untransformed=self.values, transform=transform)


def _shared_name(sources: Sequence[Tensor]) -> str:
    """Several tensors, such as a layer's experts, go by the parts of their names that they share."""
    names = [source.name.split(".") for source in sources]
    if len(set(map(len, names))) > 1:
        return ", ".join(source.name for source in sources)
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*names, strict=True))
