"""QuaRot and SpinQuant multiply the weights by orthogonal matrices, and a recipe may say that it prunes them.

Neither can be undone without what the quantizer knew, so these excuses are never proven.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from validator.tensors.lazy import CHUNK, Array, Lazy, boxes, release_buffers
from validator.weights import thresholds
from validator.weights.correspond import Correspondence, Counterpart
from validator.weights.excuse import Excuse, Grounds
from validator.weights.measure import power
from validator.weights.pair import WeightPair
from validator.weights.peers import Peers

ROTATED = Excuse(Grounds.ROTATION, "the model's weights were rotated, as by QuaRot")

# Values of each row or column that are sampled, and how many of the model's are sought among the source's. Of so
# many unrelated runs of this length the most alike correlates at about 0.5.
RUN = 64
SOUGHT = 32
MAX_RUNS = 2**16


def explain(found: Correspondence, own: Sequence[Counterpart], peers: Peers) -> None:
    """Excuse a matrix as rotated if:

    1. its values are unrelated to its source's, and its rows and columns are no signed permutation of those;
    2. it keeps its power, but for what the gains of the norms before it may have added;
    3. most weights meet 1 and 2, and one of them keeps the length of each row or each column.

    Beside those, excuse a gain that became 1, having gone into the matrices, and a bias that keeps its length.
    Under a recipe that prunes, trains or rotates, excuse all but a matrix that was merely negated or shuffled.
    """
    failed = [each for each in own if each.has_failed and not each.fault]
    if declared := found.quantizer.rewrite:
        excuse = Excuse(Grounds.RECIPE, declared)
        covered = [each for each in failed if not each.is_matrix or _is_alike(each.pair) or _is_mixed(each.pair)]
    else:
        excuse = ROTATED
        covered = _rotated(found, failed, peers) if failed and peers.mostly_wrong else []
    for each in covered:
        if not (each.excuse and each.excuse.proven):
            each.excuse = excuse


def _rotated(found: Correspondence, failed: Sequence[Counterpart], peers: Peers) -> list[Counterpart]:
    unrelated = filter(_is_mixed, (each.pair for each in peers.sample if each.verdict.differs))
    vectors = [each for each in found.pairs if not each.is_matrix and 1 < each.size <= CHUNK and each.verdict.differs]
    gains = {each: gain for each in vectors if (gain := _folded_gain(each.pair, found)) is not None}
    least = min([1.0, *(float(np.min(gain**2)) for gain in gains.values())]) * (1 - thresholds.ROTATED_POWER_CHANGE)
    most = max([1.0, *(float(np.max(gain**2)) for gain in gains.values())]) * (1 + thresholds.ROTATED_POWER_CHANGE)
    kept = [pair for pair in unrelated if least <= _power_ratio(pair) <= most]
    if len(kept) <= len(peers.sample) / 2 or not any(map(_keeps_lengths, kept)):
        return []
    matrices = [each for each in failed if each.is_matrix and _is_mixed(each.pair)]
    biases = [each for each in vectors if abs(_power_ratio(each.pair) - 1) < thresholds.ROTATED_POWER_CHANGE]
    return [*gains, *biases, *(each for each in matrices if least <= _power_ratio(each.pair) <= most)]


def _folded_gain(pair: WeightPair, found: Correspondence) -> Array | None:
    """Give the source's gain, if the model's is 1 throughout."""
    stored = pair.stored.values().array()
    offset = next((offset for offset in found.gain_offsets(pair.name) if (stored + offset == 1).all()), None)
    return None if offset is None else pair.expected.array().astype(np.float64) + offset


def _likeness(pair: WeightPair) -> float:
    """Give the cosine between the first values and their source's."""
    box = next(boxes(pair.stored.shape))
    decoded, expected = (values.full(box).astype(np.float64) for values in (pair.stored.values(), pair.expected))
    release_buffers()
    return float(np.nan_to_num(np.vdot(decoded, expected) / np.sqrt(power(decoded) * power(expected))))


def _is_alike(pair: WeightPair) -> bool:
    return _likeness(pair) >= thresholds.MIN_CORRELATION


def _is_mixed(pair: WeightPair) -> bool:
    return abs(_likeness(pair)) < thresholds.MIN_CORRELATION and not _is_rearranged(pair)


def _as_matrices(pair: WeightPair) -> tuple[Lazy, Lazy]:
    """A stack of experts becomes one tall matrix."""
    columns = next(size for size in reversed(pair.stored.shape) if size > 1)
    shape = (pair.size // columns, columns)
    return pair.stored.values().reshaped(shape), pair.expected.reshaped(shape)


def _is_rearranged(pair: WeightPair) -> bool:
    """Whether most columns, or most rows, are one of the source's, perhaps negated."""
    matrices = _as_matrices(pair)
    rows, columns = matrices[0].shape
    by_column = [each.full(((0, min(rows, RUN)), (0, min(columns, MAX_RUNS)))).T for each in matrices]
    by_row = [each.full(((0, min(rows, MAX_RUNS)), (0, min(columns, RUN)))) for each in matrices]
    release_buffers()
    for decoded, expected in (by_column, by_row):
        if decoded.shape[1] >= thresholds.SAME_VALUES_COUNT:
            best = np.abs(_unit(decoded[:SOUGHT]) @ _unit(expected).T).max(1)
            if np.median(best) > thresholds.SAME_VALUES_CORRELATION:
                return True
    return False


def _unit(runs: Array) -> Array:
    wide = runs.astype(np.float32)
    return np.asarray(np.nan_to_num(wide / np.linalg.norm(wide, axis=1, keepdims=True)))


def _square_lengths(pair: WeightPair) -> list[Array]:
    """For the rows and for the columns: their squared lengths as decoded, and as expected."""
    matrices = _as_matrices(pair)
    lengths = [np.zeros((2, size)) for size in matrices[0].shape]
    for box in boxes(matrices[0].shape):
        squares = np.square([each.full(box) for each in matrices], dtype=np.float64)
        lengths[0][:, slice(*box[0])] += squares.sum(2)
        lengths[1][:, slice(*box[1])] += squares.sum(1)
    release_buffers()
    return lengths


def _power_ratio(pair: WeightPair) -> float:
    decoded, expected = _square_lengths(pair)[0].sum(1)
    return float(decoded / expected)


def _keeps_lengths(pair: WeightPair) -> bool:
    spreads = ((np.std(decoded - expected), np.std(expected)) for decoded, expected in _square_lengths(pair))
    return any(change < thresholds.ROTATED_LENGTH_SPREAD * spread for change, spread in spreads)
