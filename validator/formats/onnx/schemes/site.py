"""One description of a quantized tensor, whichever operator states it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from validator.formats.onnx.file.model import Node, Value
from validator.tensors.encoded import Encoded

MICROSOFT = "com.microsoft"


class Family(StrEnum):
    QDQ = "QDQ"
    QOPERATOR = "QOperator"
    DYNAMIC = "dynamic"
    WEIGHT_ONLY = "weight-only"
    BLOCK_FLOAT = "block float"


class Part(StrEnum):
    """A part of a quantized tensor's description, as messages name it."""

    CODES = "weight"
    SCALE = "scale"
    ZERO_POINT = "zero point"
    AXIS = "axis"
    BLOCK_SIZE = "block_size"


class LayoutError(Exception):
    """Codes and parameters do not fit together."""

    def __init__(self, part: Part, message: str) -> None:
        super().__init__(message)
        self.part = part


class Undecodable(Exception):
    """Nothing is known to be wrong, but the values cannot be worked out. The message says why."""


Decoder = Callable[["Site", Encoded, Encoded | None, Encoded | None], Encoded]
"""Given the stored codes, scale and zero point, lays them out over the tensor's shape, or raises LayoutError."""


@dataclass(slots=True, eq=False)
class Site:
    """A place where a node reads or writes codes, with the parameters that give them their meaning."""

    node: Node
    data: Value
    """The codes: an input of the node, or its output if the node `writes` them."""
    scale: Value | None
    zero_point: Value | None
    decoder: Decoder
    axis: int | None = None
    """The axis along which the parameters vary if they are no scalars, as stated: it may be negative or absurd."""
    block: int = 0
    writes: bool = False
    slot: int | None = None
    """The input of the node that reads the codes."""
    input_scale: Value | None = None
    """For the int32 bias of a fused operator, which has no scale of its own: it is this times `scale`."""


class Operator(NamedTuple):
    family: Family
    sites: Callable[[Node], list[Site]]
    acts_as: str = "Identity"
    """The float operator that it stands for."""
    operands: tuple[int | None, ...] | None = (0,)
    """For each input of that operator, the input of this one that plays its part. None: the sites, in order."""
    repacks: bool = False
    """Its codes are stored in another shape than the weight that they stand for."""


def has_axis(rank: int, axis: int) -> bool:
    """Tell whether a tensor has an axis, which may count from the end."""
    return -rank <= axis < rank


def block_count(size: int, block: int) -> int:
    """Count the blocks along an axis. The last may be short."""
    return -(-size // block)
