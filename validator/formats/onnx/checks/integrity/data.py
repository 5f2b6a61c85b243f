"""Tensors that cannot be read, and how the others lie in their data files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from validator.formats.onnx.file.model import OnnxModel
from validator.report import Finding
from validator.rules.integrity import EXTERNAL_DATA_OVERLAP, EXTERNAL_DATA_UNREFERENCED
from validator.rules.reading import BY_DAMAGE
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile
from validator.tensors.tensor import FileRange, Tensor

# Writers start tensors at a page, or at Windows' allocation granularity, so that they can be mapped.
_ALIGNMENTS = (2**12, 2**16)


class _Range(NamedTuple):
    start: int
    stop: int
    tensor: Tensor


def unreadable(model: OnnxModel, role: str) -> Iterator[Finding]:
    """One finding for each file at fault, and one for each tensor that is at fault itself."""
    by_file: dict[tuple[Damage, str], list[tuple[Tensor, ReadError]]] = {}
    for tensor in model.tensors:
        problem = tensor.payload
        if not isinstance(problem, ReadError):
            continue
        if problem.file:
            by_file.setdefault((problem.damage, problem.file), []).append((tensor, problem))
        else:
            yield BY_DAMAGE[problem.damage].at(tensor.name, f"the {role}'s tensor {tensor.name}: {problem.message}")
    for (damage, file), lost in by_file.items():
        names = ", ".join(tensor.name for tensor, _ in lost[:3])
        more = f" and {len(lost) - 3:,} more" if len(lost) > 3 else ""
        message = f"the {role}'s data file {file}, which should hold {names}{more}: {lost[0][1].message}"
        yield BY_DAMAGE[damage].at(file, message)


def layout(model: OnnxModel) -> Iterator[Finding]:
    files: dict[Any, tuple[str, DataFile, list[_Range]]] = {}
    for location, file in model.external.files.items():
        if isinstance(file, DataFile) and file.identity != model.file.identity:
            files.setdefault(file.identity, (location, file, []))
    if not files:
        return
    for tensor in model.tensors:
        place = tensor.payload
        if isinstance(place, FileRange) and place.file.identity in files and tensor.size:
            files[place.file.identity][2].append(_Range(place.offset, place.offset + tensor.nbytes, tensor))
    # Where some tensors could not be placed, the bytes meant for them are not spare.
    whole = not any(tensor.problem for tensor in model.tensors)
    for location, file, ranges in files.values():
        ranges.sort(key=lambda claimed: claimed[:2])
        holes = list(_holes(ranges, file.size))
        yield from _overlaps(location, ranges, max(holes, default=0))
        if whole and holes and 2 * sum(holes) >= file.size:
            message = f"{sum(holes):,} of the {file.size:,} bytes of {location} belong to no tensor"
            yield EXTERNAL_DATA_UNREFERENCED.at(location, message)


def _holes(ranges: list[_Range], size: int) -> Iterator[int]:
    """The lengths of the runs that no tensor claims and alignment does not explain."""
    reached = 0
    for start, stop, _ in ranges:
        if start > reached and not any(start - reached < unit and start % unit == 0 < reached for unit in _ALIGNMENTS):
            yield start - reached
        reached = max(reached, stop)
    if size > reached:
        yield size - reached


def _overlaps(location: str, ranges: list[_Range], largest_hole: int) -> Iterator[Finding]:
    furthest = None
    for current in ranges:
        if furthest and current.start < furthest.stop:
            twins = current[:2] == furthest[:2] and current.tensor.dtype is furthest.tensor.dtype
            if not twins or largest_hole >= current.tensor.nbytes:
                first, second = (f"{r.tensor.name} (bytes {r.start:,} to {r.stop:,})" for r in (furthest, current))
                yield EXTERNAL_DATA_OVERLAP.at(current.tensor.name, f"in {location}, {second} overlaps {first}")
        if furthest is None or current.stop > furthest.stop:
            furthest = current
