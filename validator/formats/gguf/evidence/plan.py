"""How a tensor is compared with its source: with which reference encoder, and on how many of its rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.layouts import LAYOUTS, Layout
from validator.formats.gguf.evidence.flaws import Uncertainty
from validator.formats.gguf.file.imatrix import Imatrix
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.gguf.file.types import GgmlType
from validator.formats.gguf.reference.libggml import Libggml, LibraryError, Support
from validator.tensors.dtypes import BFLOAT16, DType
from validator.tensors.lazy import Lazy

# Weights that are read at a time. The work on whole blocks takes some hundred numpy calls, whatever their number.
# Twice as many are a tenth faster on two threads, but a wrong file then takes 200 MiB to inspect.
CHUNK_VALUES = 2**20
# Each block takes up to a hundred bytes of findings, and a float type has a block for each weight.
CHUNK_BLOCKS = 2**17
# Weights times Layout.encoding_cost that libggml encodes for one model: about five seconds.
ENCODING_BUDGET = 2**28


class Encoder(StrEnum):
    PYTHON = "python"
    """It encodes every row."""
    LIBGGML = "libggml"
    """It encodes a sample of the rows, and those that look wrong."""


@dataclass(frozen=True)
class Plan:
    tensor: TensorInfo
    source: Lazy
    """The values that the encoder should have read, in the stored order."""
    source_dtype: DType
    uncertainty: Uncertainty
    encoder: Encoder | None = None
    library: Libggml | None = None
    imatrix: Imatrix | None = None
    """The importance matrix that libggml is given."""
    row_stride: int = 1
    """libggml's sample is every nth row."""
    with_imatrix: bool = False
    """An importance matrix may have shaped the tensor's bytes."""
    lacks_imatrix: bool = False
    """The file says that one did, and the reference encoder is not given it."""

    @property
    def layout(self) -> Layout | None:
        """None for a float type."""
        return LAYOUTS.get(self.tensor.type.name)

    @property
    def can_reproduce(self) -> bool:
        """As far as the file tells, the reference encoder is given all that the tensor's own was."""
        return self.encoder is not None and not self.lacks_imatrix

    @property
    def may_have_underflowed(self) -> bool:
        """The encoder may have read a BF16 source by way of F16, which changes its tiniest weights and no others."""
        return self.source_dtype is BFLOAT16 and self.tensor.type.is_quantized

    @property
    def _chunk_values(self) -> int:
        return min(CHUNK_VALUES, CHUNK_BLOCKS * self.tensor.type.block_values)

    @property
    def row_length(self) -> int:
        """A row that is longer than a chunk counts as one row a block, which only an importance matrix would notice."""
        if self.tensor.row_length > self._chunk_values:
            return self.tensor.type.block_values
        return self.tensor.row_length

    @property
    def blocks_per_row(self) -> int:
        return self.row_length // self.tensor.type.block_values

    @property
    def rows(self) -> range:
        return range(self.tensor.size // self.row_length)

    @property
    def matrices(self) -> int:
        """The number of experts, or 1."""
        return math.prod(self.tensor.shape[:-2])

    @property
    def rows_per_matrix(self) -> int:
        return len(self.rows) // self.matrices

    def chunks(self, rows: range) -> Iterator[range]:
        """Cut rows into chunks. With an importance matrix none spans two experts, since each has its own."""
        boundary = self.rows_per_matrix if self.imatrix else len(self.rows)
        start = rows.start
        while start < rows.stop:
            stop = min(start + self._chunk_values // self.row_length, rows.stop, (start // boundary + 1) * boundary)
            yield range(start, stop)
            start = stop


def records_imatrix(model: GgufModel) -> bool:
    """Tell whether llama-quantize noted an importance matrix. Without the first shard, nothing says that it did not."""
    return model.metadata is None or any(key.startswith("quantize.imatrix.") for key in model.metadata)


class Planner:
    """Chooses each tensor's reference encoder from what the file records and what the user gave."""

    def __init__(self, model: GgufModel, library: Libggml | None, imatrix: Imatrix | None) -> None:
        self._library = library
        self._imatrix = imatrix
        self._is_recorded = records_imatrix(model)

    def plan(self, tensor: TensorInfo, source: Lazy, source_dtype: DType, uncertainty: Uncertainty) -> Plan:
        plan = Plan(tensor, source, source_dtype, uncertainty, library=self._library)
        in_python = codecs.can_encode(tensor.type)
        uses_imatrix = plan.layout is not None and plan.layout.uses_imatrix
        if not uses_imatrix:
            return replace(plan, encoder=self._plain_encoder(tensor.type))

        is_covered = self._imatrix is not None and self._imatrix.covers(tensor.name, plan.row_length, plan.matrices)
        plan = replace(plan, with_imatrix=self._is_recorded or is_covered)
        # One matrix may be given for several files. Python's exact check is not given up for one that records none.
        wants_imatrix = is_covered and (self._is_recorded or not in_python)
        if wants_imatrix and self._support(tensor.type) is not Support.NONE:
            return replace(plan, encoder=Encoder.LIBGGML, imatrix=self._imatrix)
        # llama-quantize encodes plainly a tensor for which its matrix has no entry.
        has_no_entry = self._imatrix is not None and not is_covered
        lacks_imatrix = self._is_recorded and not has_no_entry
        if lacks_imatrix and in_python:  # every block would differ from the plain encoder's, and that says nothing
            return replace(plan, lacks_imatrix=True)
        return replace(plan, encoder=self._plain_encoder(tensor.type), lacks_imatrix=lacks_imatrix)

    def _plain_encoder(self, ggml_type: GgmlType) -> Encoder | None:
        if codecs.can_encode(ggml_type):
            return Encoder.PYTHON
        if self._support(ggml_type) is Support.FULL:
            return Encoder.LIBGGML
        return None

    def _support(self, ggml_type: GgmlType) -> Support:
        if self._library is None:
            return Support.NONE
        try:
            return self._library.support(ggml_type)
        except LibraryError:  # the step reports it
            return Support.NONE


def sampling_stride(plans: Sequence[Plan]) -> int:
    """Choose the `row_stride` at which libggml's work on a model fits ENCODING_BUDGET."""
    native = [plan for plan in plans if plan.encoder is Encoder.LIBGGML]
    cost = sum(plan.tensor.size * LAYOUTS[plan.tensor.type.name].encoding_cost for plan in native)
    return max(1, math.ceil(cost / ENCODING_BUDGET))
