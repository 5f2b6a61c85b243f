"""A conversion to float16 clamps the numbers that stand in for infinity."""

from __future__ import annotations

from validator.tensors.encoded import Encoded
from validator.tensors.lazy import boxes
from validator.weights.correspond import Counterpart, Use
from validator.weights.diagnose import is_clamped
from validator.weights.excuse import Excuse, Grounds
from validator.weights.measure import GridComparison

# exp() of anything below this is 0 in float32, so every such number masks a score equally well.
MASKS_BELOW = -104.0
# Exporters write float32's lowest number, or nearly, where they mean minus infinity.
INFINITE_BELOW = -1e38

_MASK = Excuse(Grounds.MASK, "mask", proven=True)


def explain(each: Counterpart, use: Use) -> Excuse | None:
    """Prove a tensor that was cast to another float type to be a mask, if:

    1. it is a limit that values are clipped to, and was only clamped; or
    2. some values changed, all of which mask a score before and after, and they either reach a Softmax or stood
       for minus infinity.
    """
    pair = each.pair
    if not (isinstance(pair.stored, Encoded) and pair.stored.is_float) or pair.kept_its_type:
        return None
    comparison = GridComparison(pair)
    if use.is_bound and is_clamped(comparison):
        return _MASK
    limit = MASKS_BELOW if use.masks_scores else INFINITE_BELOW
    has_changed = False
    for box in boxes(comparison.shape):
        cells = comparison.cells(box)
        changed = cells.steps > 1
        if not ((cells.decoded[changed] < MASKS_BELOW) & (cells.expected[changed] <= limit)).all():
            return None
        has_changed |= bool(changed.any())
    return _MASK if has_changed else None
