"""Ranges of activations that do not fit the values, shown to matter by running the model without them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.outputs.allowance import RUINED, clearly_worse, in_db, is_gross, negligible
from validator.formats.onnx.checks.outputs.bench import Bench, Gaps, Run
from validator.formats.onnx.runtime.arrays import Arrays
from validator.formats.onnx.runtime.metrics import Fit, Gap
from validator.formats.onnx.runtime.process import RunFailure
from validator.formats.onnx.runtime.unrounded import Gauge, Unrounded, unround
from validator.report import Finding, Severity
from validator.rules import outputs as rules

# The range of least squared error cuts off 5% of normal values and 6% of Laplace ones at two bits, and fewer at more
# bits; percentile calibration cuts off far fewer still. So no method aims at more than a tenth.
MAX_CLIPPED = 0.1
# The share of their power that normal values lose when a tenth of them is cut off, at 1.645 standard deviations.
MAX_CUT = 0.03
MOST = 0.5
# Calibration ends a range at a value that it saw. This leaves half of eight bits to values that never come.
MIN_USED = 1 / 16
# One decibel. A range that is wrong by itself, but not the main loss, gets a warning if it costs this much.
NOTICEABLE = 1.26


class Suspect(NamedTuple):
    gauge: Gauge
    fit: Fit

    @property
    def clips(self) -> bool:
        """Many values, or a few that hold a good part of the power: a tenth of it leaves the layer 10 dB."""
        return self.fit.clipped > MAX_CLIPPED * self.fit.count or self.fit.cut > MAX_CLIPPED * self.fit.signal

    @property
    def erases(self) -> bool:
        """Most values, or a tenth of them in a range that is mostly unused."""
        unused = self.gauge.range.grid.uniform and self.fit.used < MIN_USED
        return self.fit.faint > (MAX_CLIPPED if unused else MOST) * self.fit.count

    def is_wrong(self, generated: bool) -> bool:
        """No calibration on data like these samples gives this range."""
        fit = self.fit
        if self.clips:
            share, cut = (MOST, RUINED) if generated else (MAX_CLIPPED, MAX_CUT)
            # Three standard deviations of the count, which matters for a layer of few values.
            chance = 3 * math.sqrt(share * (1 - share) * fit.count)
            return fit.clipped > share * fit.count + chance and fit.cut > cut * fit.signal
        return fit.faint > MOST * fit.count and fit.used < MIN_USED and not self.gauge.origin.bounded


class Verdict(NamedTuple):
    findings: list[Finding]
    outputs: list[str]
    """Those that the ranges spoil."""


def run_gauged(bench: Bench, model: Unrounded) -> tuple[Run, list[Suspect]]:
    """Run the unrounded model, in which each range meets values that no earlier range has harmed."""
    fits = {gauge.steps: Suspect(gauge, _empty_fit(gauge)) for gauge in model.gauges}
    runtime, run = bench.runtime, []
    runtime.load(model.draft.write(fits))
    for sample in bench.samples:
        result, outputs = runtime.run(sample), {}
        for name, array in result.items():
            if name in fits:
                fits[name].fit.add(array)
            else:
                outputs[name] = array
        run.append(Arrays.write(result.path, outputs))
    return run, [found for found in fits.values() if found.fit.count and (found.clips or found.erases)]


def _empty_fit(gauge: Gauge) -> Fit:
    return Fit(*gauge.range.codes, float(gauge.range.grid.gap(np.zeros(1))[0]))


def judge(bench: Bench, suspects: Sequence[Suspect], reference: Run) -> Verdict:
    """`reference` is what the model gives if its activations lose nothing."""
    # The rewritten graph with every range left in, since the real one may also lose to kernels that saturate.
    gaps = _without(bench, (), reference) if suspects else {}
    wrong = [suspect for suspect in suspects if suspect.is_wrong(bench.generated)]
    for group in (wrong, suspects if len(suspects) > len(wrong) else []):
        lifted = _without(bench, group, reference) if group and gaps else {}
        mended = [name for name, gap in lifted.items() if gap.count and clearly_worse(gaps[name], gap)]
        helped = [name for name, gap in lifted.items() if gaps[name].error > NOTICEABLE * gap.error + negligible(gap)]
        if mended or (helped and group is wrong):
            name = min(mended or helped, key=lambda name: gaps[name].sqnr)
            gap, better = gaps[name], lifted[name]
            sure = bool(mended) and (not bench.generated or is_gross(gap, better.error + negligible(gap)))
            return Verdict(list(_findings(group, name, gap, better, sure and group is wrong)), mended)
    return Verdict([], [])


def _without(bench: Bench, group: Sequence[Suspect], reference: Run) -> Gaps:
    sites = {suspect.gauge.site for suspect in group}
    try:
        model = unround(bench.quantized, bench.source, bench.runtime.new_path(), sites)
        return bench.gaps(reference, bench.run(model.draft.write()))
    except RunFailure:
        return {}


def _findings(group: Sequence[Suspect], output: str, gap: Gap, better: Gap, certain: bool) -> Iterator[Finding]:
    """Each range that is wrong by itself gets a finding. Of those that are only unusual, the worst stands for all."""
    others = f" and {len(group) - 1} more like it" if len(group) > 1 else ""
    effect = f"; the activations leave {output} {in_db(gap)}, and {in_db(better)} without this range{others}"
    for gauge, fit in group if certain else [max(group, key=_harm)]:
        step, ends = gauge.range.step, f"{gauge.range.low:.3g} to {gauge.range.high:.3g}"
        message = f"{gauge.site.node.label} has the range {ends} (scale {step:.3g}), but the values span "
        message += f"{fit.least * step:.3g} to {fit.most * step:.3g}"
        if Suspect(gauge, fit).clips:
            rule, share = rules.ACTIVATION_RANGE_CLIPS, f"{100 * fit.clipped / fit.count:.3g}% are cut off"
        else:
            rule, share = rules.ACTIVATION_RANGE_TOO_WIDE, f"{fit.faint / fit.count:.0%} are within a step of zero"
        layer = f"; the models first part at {gauge.origin.layer}" if gauge is group[0].gauge and certain else ""
        severity = Severity.ERROR if certain else Severity.WARNING
        yield rule.at(gauge.origin.name, f"{message}, and {share}{effect}{layer}", severity=severity)


def _harm(suspect: Suspect) -> tuple[bool, float]:
    fit = suspect.fit
    return not suspect.gauge.origin.bounded, max(fit.cut / fit.signal, fit.faint / fit.count)
