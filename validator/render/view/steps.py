"""The view of one step."""

from __future__ import annotations

from validator.render.view.causes import Located, causes_of, tally
from validator.render.view.figures import figures_of
from validator.render.view.layers import LayerNames
from validator.render.view.tables import tables_of
from validator.render.view.types import Standing, StepView
from validator.report import MERGE_STEP, ModelReport, StepName, StepResult

TITLES: dict[str, str] = {
    StepName.INTEGRITY: "Is the file whole and well-formed?",
    StepName.FUZZY: "Did quantization run, and in which scheme?",
    StepName.AUXILIARY: "Did the tokenizer and configs come along?",
    StepName.METADATA: "Are the inputs, outputs and header the same?",
    StepName.MD5: "Are the excluded tensors unchanged?",
    StepName.INVARIANTS: "Are scales, zero points and packing valid?",
    StepName.WEIGHTS: "Is each weight faithful to its source?",
    StepName.GRAPH: "Are the operators and wiring those of the source?",
    StepName.TARGET: "Will the named runtime take this model?",
    StepName.OUTPUTS: "Do both models compute the same?",
    MERGE_STEP: "Do the shards add up to one run?",
}
_UNKNOWN_TITLE = "A step of another version"
# The numbers that users of AMD Quark's result validator know.
_QUARK_NUMBERS: dict[str, int] = {StepName.AUXILIARY: 1, StepName.MD5: 2, StepName.METADATA: 3, StepName.FUZZY: 4}


def view_step(step: StepResult, model: ModelReport, names: LayerNames) -> StepView:
    number = _QUARK_NUMBERS.get(step.step)
    return StepView(
        id=step.step,
        title=TITLES.get(step.step, _UNKNOWN_TITLE),
        label=f"Step {number}: {step.step}" if number else step.step,
        standing=_standing(step),
        status=_status(step),
        figures=figures_of(step),
        tally=tally(step.findings),
        causes=causes_of(Located(finding, model, names) for finding in step.findings),
        tables=tables_of(step, names),
    )


def _standing(step: StepResult) -> Standing:
    if step.failed:
        return Standing.FAILED
    if step.incomplete:
        return Standing.INCOMPLETE
    if step.skipped:
        return Standing.NOT_APPLICABLE
    return Standing.WARNED if tally(step.findings) else Standing.PASSED


def _status(step: StepResult) -> str:
    if step.failed:
        return "FAIL"
    if step.skipped:
        return "skipped"
    if step.incomplete:
        return "partial"
    return "warning" if tally(step.findings) else "ok"
