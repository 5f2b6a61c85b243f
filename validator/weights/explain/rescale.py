"""Equalization, SmoothQuant and AWQ move a factor for each channel from one layer into the next.

The factors are stored nowhere, so they are estimated from the tensors at a link's ends. One and the same factor then
goes into the expected values of all of them, and the judge holds every weight to those. That is the proof: an estimate
that is off can only make a tensor fail.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from validator.rules.weights import RESCALING_MISMATCH
from validator.weights.causes import Cause, Diagnosis
from validator.weights.correspond import Correspondence, Counterpart
from validator.weights.decide import decide
from validator.weights.excuse import Excuse, Grounds
from validator.weights.explain.estimate import Estimate, as_computed, estimate_factors
from validator.weights.links import NO_CHANNEL, End, Link
from validator.weights.outcomes import wrong_outcome
from validator.weights.pair import WeightPair
from validator.weights.scaling import Scaling, rescaled
from validator.weights.thresholds import EXTREME_SIGMAS
from validator.weights.verdict import State

# Factors are estimated anew if they rested on those of a link that turned out to have none. That seldom repeats.
MAX_ROUNDS = 3
# Tensors. So many readers are asked how to read a norm, and so many failed matrices whether factors would mend them.
MAX_ASKED = 16


def explain(found: Correspondence, measure: Callable[[], bool]) -> None:
    """Prove a rescale along a link, if:

    1. nothing reads its channels that undoes no factor, as a Sigmoid, a residual sum or an output does;
    2. a reader follows all of its producers, or the recipe or some norm shows that the model was rescaled;
    3. every producer, bias and reader is sound under one and the same positive factor for each channel;
    4. all that reads the channels is known. If not, the producer is excused without proof, provided that a reader
       follows it or that something else has changed which could.

    Factors that do not cancel along a link that meets 1, 2 and 4 are an error. `measure` judges the tensors as they
    stand and tells whether all are settled. It is put off if a rescale is to be expected, so that each is read once.
    """
    is_declared = found.quantizer.rescales
    if not (is_declared or any(map(_is_changed_vector, found.pairs))) and measure():
        return
    search = _Search(found)
    links = [link for link in search.links if not link.obstacle]
    after_gains = (link for link in links if any(_is_changed_vector(end.tensor) for end in link.producers))
    is_expected = is_declared or any(search.review(link, insist=False) for link in after_gains)
    if not is_expected:
        measure()
    links = [link for link in links if not all(end.tensor.is_settled for end in link.ends)]
    # A weight between two links shows the factors of either only once it has those of the other.
    for _ in range(MAX_ROUNDS):
        ends = Counter(end.tensor for link in links for end in link.witnesses)
        chained = (link for link in links if not link.doubt and any(ends[end.tensor] > 1 for end in link.readers))
        leading = [link for link in chained if not _is_unchanged(link.producers[0].tensor)]
        for link in leading:
            _give(link.witnesses, search.made(link))
        for link in reversed(links):
            fails_anyway = any(end.tensor.has_failed for end in link.producers)
            search.review(link, insist=is_declared or (is_expected and not fails_anyway))
        links = [link for link in links if link in search.used]
        if all(link in search.used for link in leading):
            break
    search.apply()
    measure()
    search.blame()


class _Search:
    def __init__(self, found: Correspondence) -> None:
        self.found = found
        self.links = list(found.links(found.pairs))
        self.ends: defaultdict[Counterpart, dict[End, Link]] = defaultdict(dict)
        for link in self.links:
            for end in link.ends:
                self.ends[end.tensor][end] = link
        self.offsets: dict[Counterpart, float] = {}
        """What is added to a norm's weight to give its gain."""
        self.used: dict[Link, list[tuple[Counterpart, str]]] = {}
        """The links that have factors, each with the ends that do not undo them, and how."""

    def _seen(self, end: End) -> Estimate:
        """Estimate a link's factors from the channels that one end has in it."""
        each = end.tensor
        others = [other.scaling for other in self.ends[each] if other.scaling and other is not end]
        try:
            logs, errors = estimate_factors(each.pair, end.shape, others, self.offsets.get(each, 0))
        except self.found.decode_errors:  # its outcome says so
            return Estimate.unknown(len(end.in_link))
        estimate = Estimate(-logs if end.divides else logs, errors)
        return estimate if end.channels is None else estimate.take(end.channels != NO_CHANNEL)

    def made(self, link: Link) -> Estimate:
        """Estimate its factors from its first end. Of the ways to read a norm, take what a reader agrees with best."""
        first, *others = link.witnesses
        each = first.tensor
        readings = {}
        for offset in self.found.gain_offsets(each.name) if others and not each.is_matrix else (0.0,):
            self.offsets[each] = offset
            readings[offset] = Estimate.unknown(link.size).improved(self._seen(first), first.in_link, first.divides)
        if len(readings) > 1:
            readers = list(map(self._seen, others[:MAX_ASKED]))
            self.offsets[each] = min(readings, key=lambda key: min(one.over(readings[key]).distance for one in readers))
        return readings[self.offsets[each]]

    def review(self, link: Link, *, insist: bool) -> bool:
        """Give a link's ends their factors, or take them away, and tell which. To `insist` takes no follower."""
        first, *others = link.witnesses
        best = made = self.made(link)
        followers = []
        faults = []
        for end in others:
            seen = self._seen(end)
            theirs = made.take(end.in_link)
            if seen.follows(
                theirs, 0 if _hides_factors(first.tensor) and _hides_factors(end.tensor) else EXTREME_SIGMAS
            ):
                followers.append(end)
            if ratio := seen.over(theirs).mismatch(growth=first.divides - end.divides):
                faults.append((end.tensor, _why_not_cancelled(first.tensor, made, seen, ratio)))
            elif end in followers or not link.doubt:
                best = best.improved(seen, end.in_link, end.divides)
        if link.doubt:
            is_used = bool(followers) or _may_be_undone(link, made)
        else:
            is_used = {*link.producers[1:]} < {*followers} or (insist and (bool(faults) or best.is_rescaled))
        self.used.pop(link, None)
        for end in link.ends:
            end.scaling = None
        if is_used:
            self.used[link] = [] if link.doubt else faults
            _give([first, *(followers if link.doubt else others)], best)
            for bias in link.biases:
                if best.is_rescaled or not bias.tensor.verdict.exact:
                    _give([bias], best.nearest_to(self._seen(bias), bias.in_link))
        return is_used

    def apply(self) -> None:
        """Hold each tensor to its factors, or excuse it if they cannot be proven to cancel."""
        for each, message in chain(*self.used.values()):
            each.fault = RESCALING_MISMATCH.at(each.name, message)
        for each, ends in self.ends.items():
            taken = [(end, end.scaling, link) for end, link in ends.items() if end.scaling]
            if not taken:
                continue
            _, scalings, links = zip(*taken, strict=True)
            pair = _rescaled(each.pair, scalings, links[0].explanation, self.offsets.get(each, 0))
            is_bias = any(end in link.biases for end, _, link in taken)
            doubts = (link.doubt for end, _, link in taken if not (link.producers and end in link.readers))
            if doubt := next(filter(None, doubts), ""):
                if is_bias or decide(pair).sound:
                    each.excuse = Excuse(Grounds.RESCALE, doubt)
            elif not (each.is_settled and decide(pair).sound):  # or else its factors are 1, as far as it shows
                was_left_out = is_bias and each.verdict.exact
                each.hold_to(pair)
                if was_left_out and (error := each.verdict.deviation) and error.far.total:
                    each.fault = wrong_outcome(pair, each.verdict, Diagnosis(Cause.BIAS_NOT_RESCALED)).finding

    def blame(self) -> None:
        """A matrix that factors would mend is wrong if nothing undoes them, however near to its source it is."""
        unused = ((end, link) for link in self.links for end in link.witnesses if not end.scaling)
        for end, link in islice((each for each in unused if _is_wrong_throughout(each[0].tensor)), MAX_ASKED):
            each = end.tensor
            own = estimate_factors(each.pair, end.shape)
            if own.is_rescaled and decide(_rescaled(each.pair, [own.scaling(end.shape)])).sound:
                why = link.obstacle or "no other tensor has the factors that would undo that"
                diagnosis = Diagnosis(Cause.RESCALE_NOT_UNDONE, why)
                each.verdict = replace(each.verdict, state=State.WRONG, diagnosis=diagnosis, doubt=None)


def _is_changed_vector(each: Counterpart) -> bool:
    return not each.is_matrix and each.verdict.differs


def _is_unchanged(each: Counterpart) -> bool:
    """A matrix is not read just to find out."""
    return (each.is_measured or not each.is_matrix) and each.verdict.exact


def _hides_factors(each: Counterpart) -> bool:
    """A mild factor shows only faintly in a rounded matrix, and one that is taken for granted there does no harm."""
    return each.is_matrix and not each.pair.kept_its_type and not _is_unchanged(each)


def _is_wrong_throughout(each: Counterpart) -> bool:
    return each.has_failed and each.is_matrix and not (each.verdict.local or each.excuse or each.fault)


def _give(ends: Iterable[End], estimate: Estimate) -> None:
    factor, tolerance, _ = estimate.scaling()
    for end in ends:
        own = [factor, tolerance]
        if end.channels is not None:  # NO_CHANNEL picks the last
            own = [np.append(factor, np.float32(1))[end.channels], np.append(tolerance, np.float16(0))[end.channels]]
        end.scaling = Scaling(own[0].reshape(end.shape), own[1].reshape(end.shape), end.divides)


def _rescaled(pair: WeightPair, scalings: Iterable[Scaling], explanation: str = "", offset: float = 0) -> WeightPair:
    """A block format's own measurement knows nothing of factors, so its codes are judged."""
    pair = rescaled(pair, list(scalings), explanation, offset)
    dtype = as_computed(pair).dtype if not pair.is_matrix else pair.source_dtype
    source_dtype = dtype if dtype.is_half else pair.source_dtype
    return replace(pair, stored=pair.stored.encoded() or pair.stored, source_dtype=source_dtype)


def _may_be_undone(link: Link, made: Estimate) -> bool:
    """Factors that vary need a partner with channels. One for all channels needs a multiplier of just that size."""
    if made.mismatch():
        return link.may_have_partner
    logs = (sign * np.log(abs(scalar)) for scalar in link.scalars for sign in (1, -1))
    return made.is_rescaled and any(not made._replace(log=made.log - log).is_rescaled for log in logs)


def _why_not_cancelled(producer: Counterpart, made: Estimate, seen: Estimate, ratio: float) -> str:
    feeder = f"{producer.name}, which feeds it,"
    if not made.is_rescaled:
        cause = f"its columns were rescaled, but {feeder} has the source's values"
    elif not seen.is_rescaled:
        cause = f"{feeder} was rescaled, but its own columns were not"
    else:
        cause = f"its columns and {feeder} were rescaled by different factors"
    return f"{cause}; that leaves channels off by a factor of {ratio:.3g}"
