"""Tensors that cannot be read, and how the others lie in their data files."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from validator.formats.onnx.file.model import OnnxModel
from validator.report import Finding, first_few
from validator.rules.integrity import EXTERNAL_DATA_OVERLAP, EXTERNAL_DATA_UNREFERENCED
from validator.rules.reading import BY_DAMAGE
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile
from validator.tensors.tensor import FileRange, Tensor

# Bytes. Writers start tensors at a page, or at Windows' allocation granularity, so that they can be mapped.
_ALIGNMENTS = (2**12, 2**16)


class _Extent(NamedTuple):
    """The bytes of a data file that one tensor claims."""

    start: int
    stop: int
    tensor: Tensor

    def __str__(self) -> str:
        return f"{self.tensor.name} (bytes {self.start:,} to {self.stop:,})"

    def duplicates(self, other: _Extent) -> bool:
        return (self.start, self.stop, self.tensor.dtype) == (other.start, other.stop, other.tensor.dtype)


class _Usage(NamedTuple):
    location: str
    size: int
    extents: list[_Extent]


def unreadable(model: OnnxModel, role: str) -> Iterator[Finding]:
    """Yield one finding for each file at fault, and one for each tensor that is at fault itself."""
    by_file: dict[tuple[Damage, str], list[Tensor]] = {}
    for tensor in model.tensors:
        problem = tensor.payload
        if not isinstance(problem, ReadError):
            continue
        if problem.file:
            by_file.setdefault((problem.damage, problem.file), []).append(tensor)
        else:
            yield BY_DAMAGE[problem.damage].at(tensor.name, f"the {role}'s tensor {tensor.name}: {problem.message}")
    for (damage, file), lost in by_file.items():
        names = [tensor.name for tensor in lost]
        problem = lost[0].payload
        assert isinstance(problem, ReadError)
        message = f"the {role}'s data file {file}, which should hold {first_few(names)}: {problem.message}"
        yield BY_DAMAGE[damage].at(file, message, related=names)


def layout(model: OnnxModel) -> Iterator[Finding]:
    """Report tensors that overlap in a data file, and files that are mostly unused."""
    usages = _usages(model)
    if not usages:
        return
    # Where some tensors could not be placed, the bytes meant for them are not spare.
    all_placed = not any(tensor.problem for tensor in model.tensors)
    for usage in usages:
        holes = list(_holes(usage))
        yield from _overlaps(usage, largest_hole=max(holes, default=0))
        is_mostly_unused = sum(holes) >= usage.size / 2 > 0
        if all_placed and is_mostly_unused:
            message = f"{sum(holes):,} of the {usage.size:,} bytes of {usage.location} belong to no tensor"
            yield EXTERNAL_DATA_UNREFERENCED.at(usage.location, message)


def _usages(model: OnnxModel) -> list[_Usage]:
    """List each data file once, under whatever names, with its extents in order."""
    usages: dict[Hashable, _Usage] = {}
    for location, file in model.external.files.items():
        if isinstance(file, DataFile) and file.identity != model.file.identity:
            usages.setdefault(file.identity, _Usage(location, file.size, []))
    if not usages:
        return []
    for tensor in model.tensors:
        match tensor.payload:
            case FileRange(file, offset) if tensor.size and file.identity in usages:
                usages[file.identity].extents.append(_Extent(offset, offset + tensor.nbytes, tensor))
    for usage in usages.values():
        usage.extents.sort(key=lambda extent: (extent.start, extent.stop))
    return list(usages.values())


def _holes(usage: _Usage) -> Iterator[int]:
    """Yield the lengths of the runs that no tensor claims and alignment does not explain."""
    reached = 0
    for extent in usage.extents:
        if extent.start > reached and not _is_padding(reached, extent.start):
            yield extent.start - reached
        reached = max(reached, extent.stop)
    if usage.size > reached:
        yield usage.size - reached


def _is_padding(start: int, stop: int) -> bool:
    """Tell whether a gap ends at the first aligned offset from its start."""
    return any(stop == start + -start % alignment for alignment in _ALIGNMENTS)


def _overlaps(usage: _Usage, largest_hole: int) -> Iterator[Finding]:
    """Equal tensors may share their bytes, unless a hole shows where the second was meant to lie."""
    if not usage.extents:
        return
    furthest, *others = usage.extents
    for extent in others:
        is_shared = extent.duplicates(furthest) and largest_hole < extent.tensor.nbytes
        if extent.start < furthest.stop and not is_shared:
            yield EXTERNAL_DATA_OVERLAP.at(extent.tensor.name, f"in {usage.location}, {extent} overlaps {furthest}")
        if extent.stop > furthest.stop:
            furthest = extent
