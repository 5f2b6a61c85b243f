"""Takes the error of each output apart, by running the twin and the unrounded model.

The twin is the source with the decoded weights put in. The error has three parts: what the weights cost (source to
twin), what rounding the activations costs (the quantized model with and without it), and a residual, which is zero in
a sound model.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from validator.formats.onnx.checks.outputs.allowance import is_clearly_worse
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.runtime.bench import Bench, Run, Runs
from validator.formats.onnx.runtime.decoded import TwinWeights, twin_weights
from validator.formats.onnx.runtime.variants import UnroundedRun, run_unrounded
from validator.report import plural
from validator.runners.failures import RunFailure
from validator.runners.metrics import Difference, Differences


class Parts(NamedTuple):
    """One output's error, taken apart."""

    total: Difference
    """The quantized model from the source."""
    from_twin: Difference
    """The quantized model from the twin."""
    weights: Difference
    """The twin from the source."""
    activations: Difference
    """The quantized model from itself unrounded."""
    unexplained: Difference
    """The unrounded model from the twin."""
    unrounded: Difference
    """The unrounded model from the source."""

    @property
    def residual(self) -> Difference:
        """Unrounding goes wrong if a range stood in for an operator unnoticed, but the model as it is then agrees."""
        return min(self.unexplained, self.from_twin, key=lambda difference: difference.error)


class TwinRun(NamedTuple):
    outputs: Run
    """The source's own, if no twin can be made."""
    weights: TwinWeights
    from_source: Differences
    caveats: list[str]


@dataclass(frozen=True)
class Breakdown:
    source: OnnxModel
    twin: TwinRun
    unrounded: UnroundedRun
    parts: dict[str, Parts]

    @property
    def caveats(self) -> list[str]:
        """Why the twin or the unrounded model is not exact."""
        return self.twin.caveats + self.unrounded.caveats


def break_down(bench: Bench, source: OnnxModel, runs: Runs, total: Differences) -> Breakdown:
    twin = _run_twin(bench, source, runs.source, total)
    unrounded = run_unrounded(bench, runs.quantized)
    from_twin = bench.differences(twin.outputs, runs.quantized)
    activations = bench.differences(unrounded.outputs, runs.quantized)
    unexplained = from_twin
    unrounded_from_source = total
    if unrounded.outputs is not runs.quantized:
        unexplained = bench.differences(twin.outputs, unrounded.outputs)
        unrounded_from_source = bench.differences(runs.source, unrounded.outputs)
    parts = {
        name: Parts(
            total=total[name],
            from_twin=from_twin[name],
            weights=twin.from_source[name],
            activations=activations[name],
            unexplained=unexplained[name],
            unrounded=unrounded_from_source[name],
        )
        for name in bench.compared
    }
    return Breakdown(source, twin, unrounded, parts)


def _run_twin(bench: Bench, source: OnnxModel, expected: Run, total: Differences) -> TwinRun:
    weights = twin_weights(source, bench.quantized)
    caveats = []
    if weights.undecoded:
        lacking = plural(len(weights.undecoded), "quantized weight")
        caveats.append(f"the twin lacks {lacking}, such as {weights.undecoded[0]}")
    try:
        outputs = expected
        if weights.values:
            outputs = bench.run(bench.draft(source, weights.values).write())
        from_source = bench.differences(expected, outputs)
        if not any(is_clearly_worse(from_source[name], than=total[name]) for name in from_source):
            return TwinRun(outputs, weights, from_source, caveats)
        caveats.append("the twin strays further from the source than the model does, so its weights were left out")
    except (RunFailure, *DECODE_ERRORS) as error:
        caveats.append(f"the twin cannot be run: {error}")
    return TwinRun(expected, replace(weights, values={}), bench.differences(expected, expected), caveats)
