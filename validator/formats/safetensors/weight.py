"""One parameter of a model, however it is stored."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from validator.formats.safetensors.schemes.base import Layer
from validator.formats.safetensors.schemes.groups import regrouped
from validator.tensors.computed import Computed
from validator.tensors.dtypes import BFLOAT16, DType
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Lazy, Shape, Window
from validator.tensors.tensor import FileRange, Tensor


@dataclass(frozen=True, slots=True)
class Weight:
    """A parameter of the model: a plain tensor, a quantized layer's weight, or one that cannot be read."""

    name: str
    """As a float checkpoint would have it."""
    tensor: Tensor
    """The plain tensor, or the codes."""
    nbytes: int
    """With its scales and zero points."""
    layer: Layer | None = None
    obstacle: str | None = None
    """Why its values cannot be had."""

    @property
    def encoded(self) -> Encoded:
        return self.layer.encoded if self.layer else Encoded.plain(self.tensor)

    @property
    def values(self) -> Lazy:
        return self.layer.encoded.values() if self.layer else self.tensor

    @property
    def shape(self) -> Shape:
        return self.layer.encoded.shape if self.layer else self.tensor.shape

    @property
    def float_shape(self) -> Shape:
        """Its shape in a float checkpoint, where the matrices of a stack have an axis of their own."""
        stack = self.tensor.shape[:-1]
        is_flattened = len(self.shape) == 2 and len(stack) > 1 and prod(stack) == self.shape[0]
        return (*stack, self.shape[1]) if is_flattened else self.shape

    @property
    def value_type(self) -> DType:
        """The type that its values were computed in. Loaders decode quantized weights to bfloat16."""
        return BFLOAT16 if self.layer or isinstance(self.tensor, Computed) else self.tensor.dtype

    @property
    def has_known_shape(self) -> bool:
        return self.obstacle is None and not (self.layer and self.layer.lacks_shape)

    @property
    def is_plain(self) -> bool:
        return self.layer is None and self.obstacle is None

    def in_shape(self, shape: Shape) -> Weight:
        """Take the source's shape, if the file records none and has as many values."""
        if not (self.layer and self.layer.lacks_shape and prod(shape) == prod(self.shape)):
            return self
        return replace(self, layer=replace(self.layer, encoded=regrouped(self.encoded, shape), lacks_shape=False))

    def part(self, name: str, start: int, shape: Shape) -> Weight:
        """Cut a run of values, from the one at `start`, out of a plain tensor."""
        whole = self.tensor
        assert isinstance(whole.payload, FileRange)
        place = whole.payload._replace(offset=whole.payload.offset + whole.dtype.nbytes(start))
        tensor = Tensor(whole.name, whole.dtype, shape, place)
        return Weight(name, tensor, tensor.nbytes)

    def rows(self, start: int, stop: int) -> Weight:
        """Cut one matrix out of a quantized stack."""
        assert self.layer is not None
        box = ((start, stop), (0, self.shape[1]))
        encoded = self.encoded.apply(lambda array: Window(array, box), self.encoded.group)
        nbytes = self.nbytes * (stop - start) // self.shape[0]
        return replace(self, nbytes=nbytes, layer=replace(self.layer, encoded=encoded, hypotheses=tuple))
