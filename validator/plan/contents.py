"""Finding a model's source by its values, when names fail. A wrong pair is worse than none, so a doubt means none.

Each sampled run of the model is fitted to each run of a candidate by a scale and an offset, which allows for folded
BatchNorm, smoothing and the + 1 of some norms. What is left must be no more than rounding explains. Equalization
rescales both the rows and the columns of a matrix, so one whose runs are not found is fitted by a square corner.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from math import sqrt
from pathlib import Path

import numpy as np

from validator.formats.sketch import RUN_LENGTH, Run, Sample, Sketch, root_mean_square
from validator.plan.address import spelled
from validator.plan.conventions import Match, ambiguous
from validator.plan.inspection import Inspector
from validator.plan.names import Container, container_of
from validator.plan.shortlist import RunIndex
from validator.report import plural
from validator.system.paths import absolute
from validator.tensors.lazy import Array

# Rounding to the nearest value leaves an RMS error of 0.29 steps. Tuned rounding, as GPTQ's, leaves up to twice that.
MAX_ERROR_STEPS = 0.6
# An error of this share of a run's standard deviation is a correlation of 0.92, which chance hardly ever gives.
MAX_RELATED_ERROR = 0.4
# Rounding to 4 bits moves a fitted scale by about 3%. Five times that is a rescaled channel.
RESCALED = 0.15
# In a rescaled model, the share of matching tensors that are rescaled: AWQ and SmoothQuant leave some as they are.
MIN_RESCALED_SHARE = 0.25
# Most tensors must be found. The others may be damaged, computed by the exporter, or cut from a fused one.
MIN_SAME_SHARE = 0.5
# A fine-tune moves values a little. The smallest usual one, LoRA on q and v, moves two matrices in seven.
MAX_MOVED_SHARE = 0.1
# Of two precisions, the coarser is taken only if it leaves clearly less error. Rounding to bfloat16 adds a tenth to
# the squared error of 8-bit codes, and chance moves the comparison by a fifth of that.
CLEARLY_LESS_ERROR = 0.95
# Of the model's quantized tensors, and of its others.
MAX_COMPARED = 96
# Alternating least squares gains a digit or two a round.
FITTING_ROUNDS = 8
# More candidates than this are narrowed by an index. At the coarsest rounding it finds two runs in three.
MAX_FITTED_BLINDLY = 4
MIN_INDEXED_SHARE = MIN_SAME_SHARE / 2


class Outcome(Enum):
    """What a candidate holds of one tensor."""

    SAME = auto()
    RESCALED = auto()
    MOVED = auto()
    ABSENT = auto()


@dataclass(frozen=True)
class Tally:
    outcomes: tuple[Outcome, ...]
    errors: tuple[float, ...]
    """The squared error of each run, in steps, at its best fit."""

    @property
    def found(self) -> int:
        return self.outcomes.count(Outcome.SAME) + self.outcomes.count(Outcome.RESCALED)

    @property
    def is_mostly_found(self) -> bool:
        return self.found >= MIN_SAME_SHARE * len(self.outcomes)

    @property
    def has_moved(self) -> bool:
        return self.outcomes.count(Outcome.MOVED) > MAX_MOVED_SHARE * len(self.outcomes)

    @property
    def is_rescaled(self) -> bool:
        return self.outcomes.count(Outcome.RESCALED) > MIN_RESCALED_SHARE * self.found


@dataclass(frozen=True)
class Fit:
    """How a model's quantized tensors, and those that it keeps in float, compare with one candidate."""

    quantized: Tally
    kept: Tally

    @property
    def found(self) -> int:
        return self.quantized.found + self.kept.found

    @property
    def holds(self) -> bool:
        if not self.found or not self.quantized.is_mostly_found:
            return False
        if self.quantized.is_rescaled or self.kept.is_rescaled:
            # The norms and biases that go with rescaled weights change too, but the last ones stay.
            return self.kept.found > 0 or not self.kept.outcomes
        return self.kept.is_mostly_found and not (self.quantized.has_moved or self.kept.has_moved)

    @property
    def is_exact(self) -> bool:
        return self.found > 0 and set(self.quantized.outcomes + self.kept.outcomes) == {Outcome.SAME}

    @property
    def error(self) -> float:
        return sum(self.quantized.errors)


class Runs:
    """All runs of a candidate, ready to be fitted to."""

    def __init__(self, sketch: Sketch) -> None:
        runs = [run for sample in sketch.samples for run in sample.runs if _is_telling(run)]
        values = np.array([run.values for run in runs]).reshape(-1, RUN_LENGTH)
        self.centered = values - values.mean(axis=1, keepdims=True)
        self.steps = np.array([run.step for run in runs])
        corners = [sample.corner for sample in sketch.samples if sample.corner and _is_telling(sample.corner)]
        squares = np.array([corner.values for corner in corners]).reshape(-1, RUN_LENGTH, RUN_LENGTH)
        self.corners = np.concatenate([squares, squares.swapaxes(1, 2)])
        self.corner_signs = np.sign(self.corners).astype(np.float32)
        self.corner_steps = [corner.step for corner in corners] * 2

    def tally(self, samples: Sequence[Sample]) -> Tally:
        outcomes = []
        errors: list[float] = []
        for sample in _compared(samples):
            fits = [self.best_fit(run) for run in sample.runs]
            outcome = _outcome_of_tensor({outcome for outcome, _ in fits})
            if outcome in (Outcome.MOVED, Outcome.ABSENT) and sample.corner and self.holds_rescaled(sample.corner):
                outcome = Outcome.RESCALED
            outcomes.append(outcome)
            errors.extend(error for _, error in fits)
        return Tally(tuple(outcomes), tuple(errors))

    def holds_rescaled(self, corner: Run) -> bool:
        """Tell whether a corner is one of those here, with a factor on each row and each column."""
        if not self.corner_steps or not _is_telling(corner):
            return False
        square = corner.values.reshape(RUN_LENGTH, RUN_LENGTH)
        # Such factors keep the signs within a row, even those of a folded BatchNorm, which may be negative.
        best = int(np.abs(np.einsum("nij,ij->ni", self.corner_signs, np.sign(square))).sum(axis=1).argmax())
        source = self.corners[best]
        factors = _factors(square, source)
        allowed = MAX_ERROR_STEPS * (corner.step + root_mean_square(factors) * self.corner_steps[best])
        error = root_mean_square(square - factors * source)
        # Factors that hardly vary only absorb a little of some other difference.
        gains_most = error < np.std(square - _factors(square, source, rounds=0) * source) / 2
        return bool(gains_most and error <= min(allowed, MAX_RELATED_ERROR * np.std(square)))

    def best_fit(self, run: Run) -> tuple[Outcome, float]:
        """Fit a run to the most similar one here. Give the outcome, and the squared error in steps, at most 1."""
        if not len(self.steps):
            return Outcome.ABSENT, 1.0
        centered = run.values - run.values.mean()
        products = self.centered @ centered
        scales = products / np.square(self.centered).sum(axis=1)
        best = int(np.argmax(scales * products))
        error = float(np.std(centered - scales[best] * self.centered[best]))
        allowed = MAX_ERROR_STEPS * (run.step + abs(scales[best]) * self.steps[best])
        if error > MAX_RELATED_ERROR * np.std(centered):
            return Outcome.ABSENT, 1.0
        if error > allowed:
            return Outcome.MOVED, 1.0
        outcome = Outcome.RESCALED if abs(scales[best] - 1) > RESCALED else Outcome.SAME
        return outcome, min(1.0, (error / run.step) ** 2)


def _telling(samples: Sequence[Sample]) -> list[Sample]:
    """Keep the runs that can be recognized, and the samples that have any."""
    return [replace(sample, runs=runs) for sample in samples if (runs := tuple(filter(_is_telling, sample.runs)))]


def _compared(samples: Sequence[Sample]) -> list[Sample]:
    telling = _telling(samples)
    return telling[:: len(telling) // MAX_COMPARED + 1]


def _factors(square: Array, source: Array, rounds: int = FITTING_ROUNDS) -> Array:
    """Fit a factor to each row and each column, and give their products. With no rounds, one factor serves all."""
    rows = np.full((RUN_LENGTH, 1), np.vdot(square, source) / np.vdot(source, source))
    columns = np.ones((1, RUN_LENGTH))
    for _ in range(rounds):
        rows = _slopes(square, source * columns, axis=1)
        columns = _slopes(square, source * rows, axis=0)
    return np.asarray(rows * columns)


def _slopes(found: Array, given: Array, axis: int) -> Array:
    slopes: Array = (found * given).sum(axis, keepdims=True) / np.square(given).sum(axis, keepdims=True)
    return np.asarray(np.nan_to_num(slopes))


def _is_telling(run: Run) -> bool:
    """Tell whether a run varies by enough steps to be recognized. Padding rows and fresh norms do not."""
    spread = float(np.std(run.values))
    return 0 < MAX_ERROR_STEPS * run.step <= MAX_RELATED_ERROR * spread < np.inf


def _outcome_of_tensor(of_runs: set[Outcome]) -> Outcome:
    """One run that is found will do, since a permutation or a scale for each channel spoils the other."""
    preferred = (Outcome.RESCALED, Outcome.SAME, Outcome.MOVED, Outcome.ABSENT)
    return next(outcome for outcome in preferred if outcome in of_runs)


def fit(model: Sketch, candidate: Sketch) -> Fit:
    runs = Runs(candidate)
    quantized = runs.tally([sample for sample in model.samples if sample.is_quantized])
    kept = runs.tally([sample for sample in model.samples if not sample.is_quantized])
    return Fit(quantized, kept)


class Pool:
    """Candidates of one container, which many models may seek their source among."""

    def __init__(self, paths: Sequence[Path], inspector: Inspector) -> None:
        self.sketches = _float_sketches(paths, inspector)
        self._paths = list(self.sketches)

    @cached_property
    def _index(self) -> RunIndex:
        by_sketch = (_telling(sketch.samples) for sketch in self.sketches.values())
        return RunIndex([[run for sample in samples for run in sample.runs] for samples in by_sketch])

    @cached_property
    def _by_interface(self) -> dict[Hashable, list[Path]]:
        groups: dict[Hashable, list[Path]] = {}
        for path, sketch in self.sketches.items():
            groups.setdefault(sketch.interface, []).append(path)
        return groups

    def likely_for(self, model: Sketch) -> list[Path]:
        """List those that the model is worth fitting to."""
        if len(self._paths) <= MAX_FITTED_BLINDLY:
            return self._paths
        quantized = _compared([sample for sample in model.samples if sample.is_quantized])
        tensors = quantized or _compared(model.samples)
        correlation = sqrt(1 - MAX_RELATED_ERROR**2)
        hits = Counter(owner for each in tensors for owner in self._index.owners_of(each.runs, correlation))
        indexed = [self._paths[owner] for owner, count in hits.items() if count >= MIN_INDEXED_SHARE * len(tensors)]
        alike = self._by_interface.get(model.interface, [])  # the index finds no run of an equalized model
        return indexed or (alike if len(alike) <= MAX_FITTED_BLINDLY else [])


@np.errstate(all="ignore")
def source_by_content(model: Path, pools: Callable[[Container], Iterable[Pool]], inspector: Inspector) -> Match | None:
    """Find the float model whose values the model holds: one of its own format if there is any, else a checkpoint."""
    own = inspector.sketch(model)
    if not isinstance(own, Sketch):
        return None
    for container in dict.fromkeys((container_of(model), Container.CHECKPOINT)):
        likely = {path: pool.sketches[path] for pool in pools(container) for path in pool.likely_for(own)}
        same_format = container is container_of(model)
        fitting = {
            path: likely[path]
            for path in sorted(likely)
            if absolute(path) != absolute(model) and _is_made_from(own, likely[path], same_format=same_format)
        }
        if fitting:
            return _only_one(own, fitting)
    return None


@np.errstate(all="ignore")
def source_among_namesakes(model: Path, rivals: Sequence[Path], inspector: Inspector) -> Match | None:
    """Choose among candidates that the name fits equally well. If they are one model, even a damaged copy gets it."""
    own = inspector.sketch(model)
    sketches = _float_sketches(rivals, inspector)
    if isinstance(own, Sketch) and len(sketches) == len(rivals) and (source := _same_model(own, sketches)):
        return Match(source, f"the float model of that name{_same_values(source, rivals)}")

    def pools(container: Container) -> list[Pool]:
        return [Pool([path for path in rivals if container_of(path) is container], inspector)]

    return source_by_content(model, pools, inspector)


def _is_made_from(model: Sketch, candidate: Sketch, *, same_format: bool) -> bool:
    if same_format and candidate.interface != model.interface:
        return False
    return fit(model, candidate).holds


def _float_sketches(paths: Sequence[Path], inspector: Inspector) -> dict[Path, Sketch]:
    sketches = {path: inspector.sketch(path) for path in paths}
    return {path: sketch for path, sketch in sketches.items() if isinstance(sketch, Sketch) and not sketch.is_quantized}


def _only_one(own: Sketch, fitting: dict[Path, Sketch]) -> Match:
    source = _same_model(own, fitting)
    if source is None:
        return ambiguous(list(fitting))
    found = plural(fit(own, fitting[source]).found, "sampled tensor")
    return Match(
        source, f"by its content: it holds the values of {found}{_same_values(source, list(fitting))}", by_content=True
    )


def _same_values(source: Path, rivals: Sequence[Path]) -> str:
    others = [spelled(path) for path in rivals if path != source]
    if not others:
        return ""
    return f"; {others[0]} holds the same values"


def _same_model(own: Sketch, sketches: dict[Path, Sketch]) -> Path | None:
    """If all candidates are one model at some precisions, choose the one that `own` was most likely made from."""
    finest, *others = sorted(sketches, key=lambda path: _coarseness(sketches[path]))
    for other in others:
        is_same = sketches[other].structure == sketches[finest].structure
        if not is_same or not fit(sketches[other], sketches[finest]).is_exact:
            return None
    chosen = finest
    for other in others:
        if fit(own, sketches[other]).error < CLEARLY_LESS_ERROR * fit(own, sketches[chosen]).error:
            chosen = other
    return chosen


def _coarseness(sketch: Sketch) -> float:
    """Give the mean of the steps as powers of two, relative to the values. It is rounded, so that copies tie."""
    runs = [run for sample in sketch.samples for run in sample.runs if _is_telling(run)]
    exponents = [np.log2(run.step / np.abs(run.values).max()) for run in runs]
    return round(float(np.mean(exponents or [0.0])), 1)
