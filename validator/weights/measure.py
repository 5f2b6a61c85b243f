"""How far stored codes lie from the values that they stand for, in steps of their grid."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from validator.tensors.dtypes import FLOAT, FLOAT16, DType, as_float32
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import CHUNK, Array, Box, Lazy, boxes
from validator.tensors.tensor import aligned_bytes

# A quantizer divides and we multiply and subtract, each in float32: a few roundings of 2**-24.
ARITHMETIC = 8 * FLOAT.roundoff
# Folding and equalization chain up to some hundred float32 operations, in an order that we do not know.
RECOMPUTED = 256 * FLOAT.roundoff
# float16 converters raise smaller non-zero values to this (onnxconverter-common) or to 6e-8 (onnxruntime).
FLOAT16_FLOOR = 2 * 2.0**-24
# Stands for NaN and infinite errors, so that sums stay finite and every bound fails.
HUGE = 1e6
_NO_SCRATCH: Array = np.empty(0, np.float32)


class Cells(NamedTuple):
    """One box, element by element."""

    found: Array
    expected: Array
    steps: Array
    """The error less the slack; 0 where the source lies beyond the range and the code is at that end."""
    clipped: Array
    codes: Array
    position: Array
    """Where the source lies on the grid. Like `codes`, it is measured from the zero point."""
    zero: Array | float


class Rounded(NamedTuple):
    """A tensor in which every code is the nearest one."""

    signal: float
    noise: float
    max_steps: float
    clipped: int
    cut: float = 0
    """By how many steps a value was clipped at most, at an end that lies inside the type's range."""


def sqnr(signal: float, noise: float) -> float | None:
    if not (0 < signal < math.inf and noise < math.inf):
        return None
    return 10 * math.log10(signal / noise) if noise else math.inf


def energy(values: Array) -> float:
    flat = values.ravel()
    return float(flat.dot(flat))


class Comparison:
    """Decoded values beside the expected ones, with the slack that their formats call for."""

    def __init__(
        self,
        found: Encoded,
        expected: Lazy,
        source_type: DType = FLOAT,
        magnitude: Lazy | None = None,
        slack: Lazy | None = None,
        exact: bool = False,
    ) -> None:
        """`magnitude` is given if the expected values were computed, and `slack` if they are only known that well.

        With `exact`, any difference at all counts as far more than a step.
        """
        self.exact = exact
        self.found, self.expected, self.magnitude, self.slack = found, expected, magnitude, slack
        self.source_type = source_type
        self._scratch = _NO_SCRATCH
        coarse = source_type.roundoff if source_type.bits == 16 else 0.0
        # Folding in half precision rounds each of BatchNorm's five operands, and three results.
        halves = [dtype.roundoff for dtype in (source_type, found.grid.dtype) if dtype.is_float and dtype.bits == 16]
        self.computing = 8 * max(halves) if halves else RECOMPUTED
        if found.is_float:
            self.relative = 0.0
            self.floor = FLOAT16_FLOOR if found.grid.dtype is FLOAT16 else 2.0**-126
        else:
            # Codes are often chosen with a float32 scale that is then stored narrower, or in the source's type.
            narrow = found.scale_type.roundoff if found.scale_type.bits == 16 else 0.0
            self.relative = ARITHMETIC + narrow + coarse
            low, high = found.grid.range
            self.floor = FLOAT16_FLOOR * min(high - low, 2**16) if found.scale_type is FLOAT16 else 2.0**-126

    def against(self, expected: Lazy, slack: Lazy | None = None) -> Comparison:
        """The same codes beside other values, which were computed."""
        other = Comparison(self.found, expected, self.source_type, self.magnitude or expected, slack)
        other.ends = self.ends
        return other

    @property
    def limit(self) -> float:
        """How many steps a correctly rounded integer code can be off: half a step, and the slack at the range's end."""
        low, high = self.found.grid.range
        return 0.5 + (high - low) * (self.relative + (self.computing if self.magnitude else 0))

    @cached_property
    def ends(self) -> tuple[float, float]:
        """The codes at which the quantizer saturated.

        Those are the type's ends, or narrower ones: -127 for a symmetric range, 64 or 63 for `reduce_range`.
        """
        low, high = self.found.grid.range
        if not self.found.grid.uniform:
            return low, high
        least, most = math.inf, -math.inf
        for codes in self.found.codes.chunks():
            least, most = min(least, int(codes.min())), max(most, int(codes.max()))

        def is_end(code: float) -> bool:
            size = int(abs(code))
            return size > 2 and (size & size - 1 == 0 or size & size + 1 == 0)

        return (least if low and is_end(least) else low), (most if is_end(most) else high)

    def rounded(self) -> Rounded | None:
        """The fast pass: None as soon as a code turns out not to be the nearest."""
        signal = noise = worst = cut = 0.0
        clipped, (low, high) = 0, self.found.grid.range
        quick = self._cast if self.found.is_float else self._uniform
        # A box that holds one row of blocks can broadcast their scales instead of repeating them.
        shape, group = self.found.shape, self.found.group
        row = group[0] * math.prod(shape[1:]) if group else 0
        for box in boxes(shape, row if CHUNK // 4 <= row <= CHUNK else CHUNK):
            part = None if self.exact else quick(box)
            if part is None:
                cells = self.cells(box)
                most = float(cells.steps.max())
                if most > 0.5:
                    return None
                inside = cells.clipped & (np.abs(cells.codes + cells.zero - (low + high) / 2) < (high - low) / 2 - 1)
                cut = max(cut, float(np.abs(cells.position - cells.codes).max(where=inside, initial=0)))
                finite = np.isfinite(cells.expected)
                errors = np.where(finite, cells.found - cells.expected, 0)
                part = Rounded(
                    energy(np.where(finite, cells.expected, 0)), energy(errors), most, int(cells.clipped.sum())
                )
            signal, noise, clipped = signal + part.signal, noise + part.noise, clipped + part.clipped
            worst = max(worst, part.max_steps)
        return Rounded(signal, noise, worst, clipped, cut)

    def _uniform(self, box: Box) -> Rounded | None:
        """The usual case in few passes over the box; None leaves it to `cells`."""
        found = self.found
        if found.scale is None or not found.grid.uniform or found.grid.dtype.bits > 16 or not box:
            return None
        expected, codes, scale = self.expected.full(box), found.codes.full(box), found.scale.read(box)
        expected, scale = as_float32(expected), as_float32(scale)
        zero = None if found.zero is None else found.zero.read(box)
        if len(self._scratch) < codes.size:
            self._scratch = aligned_bytes(4 * codes.size).view(np.float32)
        error = self._scratch[: codes.size].reshape(codes.shape)
        if zero is None or not np.count_nonzero(zero):
            error[...] = codes
        elif found.grid.dtype.bits < 8 and zero.dtype == codes.dtype and codes.itemsize == 1:
            error[...] = (codes - zero).view(np.int8)
        else:
            error[...] = codes
            error -= zero.astype(np.float32)
        error *= scale
        error -= expected
        signal, noise = energy(expected), energy(error)
        error *= 1 / scale
        low, high = found.grid.range
        limit = self.limit
        above, below = float(error.max()), -float(error.min())
        if above <= limit and below <= limit:
            return Rounded(signal, noise, max(above, below), 0)
        if math.isnan(above) or max(above, below) > HUGE:
            return None
        # Symmetric block quantizers put a block's largest value at -8, so its negative saturates at 7.
        clipped = 0
        for beyond, end in ((above > limit and error > limit, low), (below > limit and error < -limit, high)):
            if beyond is not False:
                clipped += int(np.count_nonzero(beyond))
                beyond &= codes != end
                if beyond.any():
                    return None
        return Rounded(signal, noise, 0.5, clipped)

    def _cast(self, box: Box) -> Rounded | None:
        if self.found.grid.dtype.bits != 16 or not box:
            return None
        expected = as_float32(self.expected.full(box))
        error = as_float32(self.found.codes.full(box)) - expected
        signal, noise = energy(expected), energy(error)
        bound = np.abs(expected)
        bound *= self.found.grid.dtype.roundoff
        bound += self.floor
        return (
            Rounded(signal, noise, 0.5, 0) if noise < math.inf and (np.abs(error, out=error) <= bound).all() else None
        )

    def cells(self, box: Box) -> Cells:
        found, grid = self.found, self.found.grid
        work: Any = found.working_type
        expected = np.atleast_1d(self.expected.full(box)).astype(work, copy=False)
        stored = np.atleast_1d(found.codes.full(box)).astype(work, copy=False)
        zero = 0.0 if found.zero is None else found.zero.read(box).astype(work)
        codes, size = stored - zero, np.abs(expected)
        if found.scale is None:
            decoded, position, clipped = codes, expected, np.zeros(codes.shape, bool)
            step = np.maximum(size, 2.0**grid.dtype.min_exponent) * (2 * grid.dtype.roundoff) if found.is_float else 1.0
        else:
            scale = found.scale.read(box).astype(work)
            decoded, position = codes * scale, expected / scale
            step = np.abs(scale) if grid.uniform else np.abs(scale) * grid.gap(position + zero).astype(work)
            low, high = self.ends
            outward = position - codes
            clipped = ((stored >= high) & (outward > 0.5 * grid.uniform)) | (
                (stored <= low) & (outward < -0.5 * grid.uniform)
            )
            clipped &= np.isfinite(position)
        slack = size * self.relative + self.floor
        if self.exact:
            slack, step = slack * 0, step / 16
        if self.magnitude is not None:
            slack += np.abs(self.magnitude.read(box)) * self.computing
        if self.slack is not None:
            slack += self.slack.read(box)
        steps = np.abs(decoded - expected)
        steps -= slack
        np.maximum(steps, 0, out=steps)
        steps /= step
        if not steps.max() <= HUGE:
            fine = (decoded == expected) | (np.isnan(decoded) & np.isnan(expected))
            fine |= (np.abs(decoded - expected) <= slack) & np.isfinite(expected)
            steps = np.where(fine, 0, np.fmin(steps, HUGE))
            position = np.where(np.isfinite(position), position, codes)
        steps[clipped] = 0
        return Cells(decoded, expected, steps, clipped, codes, position, zero)
