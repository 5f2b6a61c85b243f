"""Ranges of activations that do not fit the values, shown to matter by running the model without them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.runtime.arrays import Arrays
from validator.formats.onnx.runtime.process import RunFailure
from validator.formats.onnx.runtime.unrounded import Gauge, Unrounded, unround
from validator.metrics.outputs import Fit, Gap
from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.steps.outputs.allowance import RUINED, clearly_worse, in_db, is_gross, negligible
from validator.steps.outputs.bench import Bench, Gaps, Run

# The range of least squared error cuts off 5% of normal values and 6% of Laplace ones at two bits, and fewer at more
# bits; percentile calibration cuts off far fewer still. So no method aims at more than a tenth.
MAX_CLIPPED = 0.1
MOST = 0.5
# Calibration ends a range at a value that it saw. This leaves half of eight bits to values that never come.
MIN_USED = 1 / 16


class Suspect(NamedTuple):
    gauge: Gauge
    fit: Fit

    @property
    def clips(self) -> bool:
        """Many values, or a few that hold a good part of the power: a tenth of it leaves the layer 10 dB."""
        return self.fit.clipped > MAX_CLIPPED * self.fit.count or self.fit.cut > MAX_CLIPPED * self.fit.signal

    @property
    def erases(self) -> bool:
        return self.fit.faint > MOST * self.fit.count or (self.gauge.range.grid.uniform and self.fit.used < MIN_USED)

    def is_wrong(self, generated: bool) -> bool:
        """No calibration on data like these samples gives this range."""
        fit = self.fit
        if self.clips:
            gross = fit.clipped > MOST * fit.count and fit.cut > RUINED * fit.signal
            return gross if generated else fit.clipped > MAX_CLIPPED * fit.count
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


def judge(bench: Bench, suspects: Sequence[Suspect], twin: Run, gaps: Gaps, unrounded: Gaps) -> Verdict:
    """`gaps` and `unrounded` are the quantized model's from the twin, with its rounding and without."""
    if not any(clearly_worse(gap, unrounded[name]) for name, gap in gaps.items()):
        return Verdict([], [])
    wrong = [suspect for suspect in suspects if suspect.is_wrong(bench.generated)]
    for group in (wrong, suspects if len(suspects) > len(wrong) else []):
        mended = _mended(bench, group, twin, gaps) if group else {}
        if mended:
            name = min(mended, key=lambda name: gaps[name].sqnr)
            gap, better = gaps[name], mended[name]
            certain = group is wrong and (not bench.generated or is_gross(gap, better.error + negligible(gap)))
            return Verdict(list(_findings(group, name, gap, better, certain)), list(mended))
    return Verdict([], [])


def _mended(bench: Bench, group: Sequence[Suspect], twin: Run, gaps: Gaps) -> Gaps:
    """The outputs that are clearly better without these ranges."""
    sites = {suspect.gauge.site for suspect in group}
    try:
        run = bench.run(unround(bench.quantized, bench.source, bench.runtime.new_path(), sites).draft.write())
    except RunFailure:
        return {}
    return {name: gap for name, gap in bench.gaps(twin, run).items() if gap.count and clearly_worse(gaps[name], gap)}


def _findings(group: Sequence[Suspect], output: str, gap: Gap, better: Gap, certain: bool) -> Iterator[Finding]:
    """Each range that is wrong by itself gets a finding. Of those that are only unusual, the worst stands for all."""
    others = f" and {len(group) - 1} more like it" if len(group) > 1 else ""
    effect = f"; {output} is {in_db(gap)} from the twin, and {in_db(better)} without this range{others}"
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
