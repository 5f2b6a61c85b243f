"""The view of one model."""

from __future__ import annotations

from collections.abc import Iterator

from validator.render import units
from validator.render.view import changes
from validator.render.view.causes import NO_REASON, Located, causes_of, tally
from validator.render.view.layers import LayerNames
from validator.render.view.steps import view_step
from validator.render.view.tables import without_empty_columns
from validator.render.view.types import Advice, Measures, ModelView, Name, Standing, Table, WorstLayer
from validator.report import ModelReport, Origin, StepName
from validator.report.facts.fuzzy import FuzzyFacts
from validator.report.facts.outputs import OutputsFacts
from validator.report.facts.weights import WeightsFacts
from validator.report.summary import WEIGHTS_NOT_CHECKED

MAX_WORST_LAYERS = 8
SHORT_COMMIT = 12


def view_model(model: ModelReport, names: LayerNames) -> ModelView:
    fuzzy = model.facts(FuzzyFacts) or FuzzyFacts()
    weights = model.facts(WeightsFacts) or WeightsFacts()
    outputs = model.facts(OutputsFacts) or OutputsFacts()
    view = ModelView(
        path=model.quantized,
        source=model.source,
        standing=_standing(model),
        verdict=_verdict(model),
        why_unchecked=_why_unchecked(model),
        unchecked_by_choice=model.weights_not_checked and model.ok and not model.incomplete,
        scheme=fuzzy.scheme,
        measures=_measures(fuzzy, weights, outputs),
        origin=tuple(_origin(model.origin)),
        change="",
        changes=(),
        steps=tuple(view_step(step, model, names) for step in model.steps),
        causes=causes_of(Located(finding, model, names) for finding in model.findings),
        worst_layers=tuple(_worst_layers(weights, names)),
        advice=_advice(outputs),
        tensors=weights.tensors or (),
    )
    if model.baseline is None:
        return view
    in_full = changes.in_full(model.baseline, model.quantized, names)
    return view._replace(change=changes.in_brief(model.baseline), changes=in_full)


def _standing(model: ModelReport) -> Standing:
    if not model.ok:
        return Standing.FAILED
    if model.incomplete or model.weights_not_checked:
        return Standing.INCOMPLETE
    if tally(model.findings):
        return Standing.WARNED
    if model.is_float:
        return Standing.NOT_APPLICABLE
    return Standing.PASSED


def _verdict(model: ModelReport) -> str:
    if model.weights_not_checked:
        return WEIGHTS_NOT_CHECKED if model.ok else f"FAIL, {WEIGHTS_NOT_CHECKED}"
    if not model.ok:
        return f"FAIL in {', '.join(step.step for step in model.steps if step.failed)}"
    if model.incomplete:
        word = "partly checked"
    elif model.is_float:
        word = "well-formed"
    else:
        word = "pass"
    return ", ".join(filter(None, (word, tally(model.findings))))


def _why_unchecked(model: ModelReport) -> str:
    weights = model.step(StepName.WEIGHTS)
    if weights is None or not model.weights_not_checked:
        return ""
    return weights.reason or NO_REASON


def _measures(fuzzy: FuzzyFacts, weights: WeightsFacts, outputs: OutputsFacts) -> Measures:
    is_language_model = outputs.kl_divergence is not None
    return Measures(
        size_bytes=weights.quantized_bytes or None,
        source_bytes=weights.source_bytes or None,
        bits_per_weight=weights.bits_per_weight or fuzzy.bits_per_weight,
        weight_sqnr_db=weights.sqnr_db,
        output_sqnr_db=outputs.sqnr_db,
        output_cosine=outputs.cosine,
        top1_agreement=outputs.top1_agreement if is_language_model else None,
        kl_divergence=outputs.kl_divergence,
    )


def _origin(origin: Origin) -> Iterator[str]:
    if origin.source_found:
        yield f"The source was found {origin.source_found}."
    if origin.quantized_commit:
        yield f"The model was read at commit {origin.quantized_commit[:SHORT_COMMIT]}."
    if origin.source_commit:
        yield f"The source was read at commit {origin.source_commit[:SHORT_COMMIT]}."


def _worst_layers(weights: WeightsFacts, names: LayerNames) -> Iterator[WorstLayer]:
    for layer in weights.worst_layers[:MAX_WORST_LAYERS]:
        if layer.sqnr_db is not None:
            yield WorstLayer(names.place(layer.worst or layer.pattern), layer.sqnr_db, layer.count)


def _advice(outputs: OutputsFacts) -> Advice | None:
    if not outputs.nodes_to_exclude:
        return None
    rows = [
        (Name(row.node), units.cosine(row.cosine), units.decibels(row.sqnr_db), units.size(row.size_bytes))
        for row in outputs.nodes_to_exclude
    ]
    table = Table(("Also leave in float", "Output cosine", "Output SQNR", "Size"), rows)
    return Advice(tuple(row.node for row in outputs.nodes_to_exclude), without_empty_columns(table))
