"""The model as it will be used. Padding must not change a row, nor a later token an earlier one, nor a cache a step."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from validator.formats.onnx.checks.outputs import wording
from validator.formats.onnx.checks.outputs.allowance import (
    arithmetic_error,
    chance_factor,
    computes_in_half,
    is_gross,
    negligible_error,
)
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.runtime.bench import Bench
from validator.formats.onnx.runtime.language import is_cache_output
from validator.formats.onnx.runtime.probes import TYPE_IDS, Answers, Kind, Probe
from validator.formats.onnx.runtime.unrounded import unround
from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.runners.arrays import Arrays
from validator.runners.failures import Cause, RunFailure
from validator.runners.metrics import Difference, Differences
from validator.steps.outputs.outcome import Outcome
from validator.steps.outputs.thresholds import ONE_BIT

_BROKEN = {
    Kind.PADDING: (
        rules.MASK_IGNORED,
        "the mask is ignored: other padding leaves {output} {distance} from what it was",
    ),
    Kind.LEFT_PADDING: (
        rules.MASK_IGNORED,
        "the mask is ignored: other padding on the left leaves {output} {distance} from what it was",
    ),
    Kind.LATER_TOKENS: (
        rules.DECODER_NOT_CAUSAL,
        "the decoder sees later tokens: changing them leaves the earlier {output} {distance} from what it was",
    ),
    Kind.TWO_STEPS: (
        rules.CACHE_STEP_DIFFERS,
        "a step on the cache leaves {output} {distance} from the same text given at once, as it does if the positions "
        "or the mask leave the cache out",
    ),
}
_SITUATIONS = {Kind.PADDING: "on a padded batch", Kind.TWO_STEPS: "on a filled cache"}


def check_usage(bench: Bench, total: Differences, activations: Differences) -> tuple[Outcome, list[str]]:
    """Give the findings and the caveats. `total` and `activations` are the errors on the ordinary samples."""
    if bench.probes is None:
        return Outcome(), []
    judge = _Judge(bench, total, activations)
    findings: dict[str, Finding] = {}
    for probe in bench.probes.items:
        if finding := judge.finding(probe):
            findings.setdefault(finding.rule, finding)
    return Outcome.of(findings.values()), [*bench.probes.caveats, *judge.caveats]


class _Judge:
    def __init__(self, bench: Bench, total: Differences, activations: Differences) -> None:
        self.caveats: list[str] = []
        self._bench = bench
        self._total = total
        self._activations = activations
        self._source = bench.source_answers
        self._found = bench.quantized_answers

    def finding(self, probe: Probe) -> Finding | None:
        if probe.kind is Kind.TOKEN_TYPES:
            return next(self._lost_types(probe), None)
        if probe not in self._found.outputs:
            return self._not_run(probe)
        broken = next(self._broken(probe), None) if probe.kind in _BROKEN else None
        if broken is None and probe.kind in (Kind.PADDING, Kind.LONG) and probe in self._source.outputs:
            return next(self._strays(probe), None)
        return broken

    def _not_run(self, probe: Probe) -> Finding | None:
        failure = self._found.failures.get(probe)
        situation = _situation(probe)
        if failure and failure.cause is not Cause.LIMIT and probe in self._source.outputs and situation:
            message = f"it fails {situation}, where the source runs: {failure}"
            return rules.INFERENCE_FAILED.at(self._bench.quantized.path.as_posix(), message, severity=Severity.WARNING)
        if situation:
            self.caveats.append(f"the model was not run {situation}")
        return None

    def _broken(self, probe: Probe) -> Iterator[Finding]:
        """Report each output that differs between the probe's two runs, where the source's does not."""
        rule, template = _BROKEN[probe.kind]
        is_step = probe.kind is Kind.TWO_STEPS  # a checkpoint needs no trial of that
        control = self._between_runs(probe, self._source)
        for name, change in self._between_runs(probe, self._found).items():
            if not self._is_changed(change) or not (is_step or name in control):
                continue
            message = template.format(output=name, distance=wording.distance(change))
            if name in control and self._is_changed(control[name]):
                if is_step:
                    yield rule.at(name, f"{message}; the source has the same fault", severity=Severity.WARNING)
            elif self._is_changed_without_rounding(probe, name):
                yield rule.at(name, message)
            elif change.error > 2 * ONE_BIT * self._usual(self._activations, name, change):  # two runs, each rounded
                hint = "Calibrate on padded batches and on steps with a cache too, or leave the mask's nodes in float."
                yield rule.at(name, f"{message}; the ranges of its activations cause that", hint)

    def _strays(self, probe: Probe) -> Iterator[Finding]:
        """Report each output that is far further from the source than it is on the ordinary samples."""
        model = self._bench.quantized
        is_exact = not (model.is_quantized or computes_in_half(model))
        expected, found = self._source.outputs[probe][0], self._found.outputs[probe][0]
        for name, difference in self._differences(probe, expected, found).items():
            usual = self._usual(self._total, name, difference) + arithmetic_error(difference, model)
            if difference.not_finite or difference.error > (1 if is_exact else ONE_BIT**2) * usual:
                message = (
                    f"{_situation(probe)} it is {wording.distance(difference)} from the source, and on the other "
                    f"samples {wording.distance(self._total[name])}"
                )
                hint = "Export and calibrate with such inputs too: tracing keeps only the branch that it took."
                rule = rules.OUTPUT_DIVERGES if is_exact or is_gross(difference, usual) else rules.OUTPUT_UNEXPLAINED
                yield rule.at(name, message, hint)

    def _lost_types(self, probe: Probe) -> Iterator[Finding]:
        are_given = any(TYPE_IDS in sample.names for sample in self._bench.samples)
        for name, change in self._between_runs(probe, self._source).items():
            if change.error > negligible_error(change):
                message = (
                    f"the model takes no {TYPE_IDS}, so for a pair of texts it cannot give the checkpoint's {name}, "
                    f"which is {wording.distance(change)} from itself without them"
                )
                yield rules.TOKEN_TYPES_IGNORED.at(name, message, severity=Severity.ERROR if are_given else None)

    def _is_changed(self, change: Difference) -> bool:
        return change.error > arithmetic_error(change, self._bench.quantized)

    def _is_changed_without_rounding(self, probe: Probe, name: str) -> bool:
        """A range that is computed as the model runs lets every token move every other by a rounding."""
        change = self._between_runs(probe, self._unrounded).get(name)
        return change is not None and self._is_changed(change)

    @cached_property
    def _unrounded(self) -> Answers:
        """Empty if the rounding cannot be taken out."""
        bench = self._bench
        assert bench.probes is not None
        try:
            model = unround(bench.draft(bench.quantized), bench.source)
            if model.still_rounding:
                return Answers({}, {})
            if not model.is_changed:
                return self._found
            bench.load_plain(model.draft.write())
        except (RunFailure, *DECODE_ERRORS):
            return Answers({}, {})
        return bench.probes.answers(bench.runtime.run, tuple(_BROKEN))

    def _usual(self, errors: Differences, name: str, like: Difference) -> float:
        """Scale an error on the ordinary samples to the size of another comparison."""
        known = [errors.get(name), self._total.get(name)]
        measured = next((each for each in known if each and each.error), None)
        if measured is None:
            return 0.0 if name in self._total else like.signal
        return chance_factor(like) * measured.share_of_signal(measured.error) * like.signal + negligible_error(like)

    def _between_runs(self, probe: Probe, answers: Answers) -> Differences:
        return self._differences(probe, *answers.outputs[probe]) if probe in answers.outputs else {}

    def _differences(self, probe: Probe, reference: Arrays, other: Arrays) -> Differences:
        expected, found = self._bench.read(reference), self._bench.read(other)
        differences = {}
        for name, values in expected.items():
            is_compared = probe.kind is Kind.TWO_STEPS or (name in self._total and not is_cache_output(name))
            if is_compared and name in found and values.dtype.kind == "f":
                parts = (values, found[name]) if is_cache_output(name) else map(probe.part_of, (values, found[name]))
                difference = Difference()
                difference.add(*parts)
                if not difference.shape_mismatch:
                    differences[name] = difference
        return differences


def _situation(probe: Probe) -> str:
    return probe.detail if probe.kind is Kind.LONG else _SITUATIONS.get(probe.kind, "")
