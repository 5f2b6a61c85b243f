"""The view of one model."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from validator.render import units
from validator.render.view import changes
from validator.render.view.causes import NO_REASON, Located, causes_of, tally
from validator.render.view.layers import LayerNames, kind_of, layer_of
from validator.render.view.steps import view_step
from validator.render.view.tables import without_empty_columns
from validator.render.view.types import Advice, Measures, ModelView, Name, Standing, Table, WorstLayer
from validator.report import ModelReport, Origin, StepName, plural
from validator.report.facts.fuzzy import FuzzyFacts
from validator.report.facts.integrity import IntegrityFacts
from validator.report.facts.outputs import OutputsFacts
from validator.report.facts.weights import REMOVED, UNVERIFIED, WRONG, ClassTotal, TensorRow, WeightsFacts
from validator.report.summary import WEIGHTS_NOT_CHECKED

MAX_WORST_LAYERS = 8
SHORT_COMMIT = 12
# A share of the weights. With less verified, their SQNR is not the model's.
NEARLY_ALL = 0.99
# Decibels: 6.02 for each of float32's 24 bits. Noise below that is none worth listing.
NOISELESS_DB = 144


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
        measures=_measures(model, fuzzy, weights, outputs),
        origin=tuple(_origin(model.origin)),
        change="",
        changes=(),
        steps=tuple(view_step(step, model, names) for step in model.steps),
        causes=causes_of(Located(finding, model, names) for finding in model.findings),
        worst_layers=tuple(islice(_worst_layers(weights, names), MAX_WORST_LAYERS)),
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
        word = f"partly checked: {_left_out(model)}"
    elif model.is_float:
        word = "well-formed"
    else:
        word = "pass"
    return ", ".join(filter(None, (word, tally(model.findings))))


def _left_out(model: ModelReport) -> str:
    """Say in a few words what a partial check left out. The findings give each reason."""
    weights = model.facts(WeightsFacts)
    phrases = []
    for step in filter(lambda step: step.incomplete, model.steps):
        if step.step == StepName.WEIGHTS and weights and (count := weights.count_of(UNVERIFIED)):
            phrases.append(f"{plural(count, 'tensor')} unverified")
        else:
            phrases.append(f"{step.step} {'skipped' if step.skipped else 'incomplete'}")
    return ", ".join(phrases)


def _why_unchecked(model: ModelReport) -> str:
    weights = model.step(StepName.WEIGHTS)
    if weights is None or not model.weights_not_checked:
        return ""
    return weights.reason or NO_REASON


def _measures(model: ModelReport, fuzzy: FuzzyFacts, weights: WeightsFacts, outputs: OutputsFacts) -> Measures:
    is_language_model = outputs.kl_divergence is not None
    size = weights.quantized_bytes or (model.facts(IntegrityFacts) or IntegrityFacts()).size_bytes
    used_bytes = weights.source_bytes - weights.classes.get(REMOVED, ClassTotal()).bytes
    without_sqnr = _why_no_sqnr(weights)
    is_rounded_plainly = all(row.exact or row.max_steps is None for row in weights.tensors or () if row.is_matrix)
    return Measures(
        size_bytes=size or None,
        source_bytes=weights.source_bytes or None,
        size_share=size / used_bytes if size and used_bytes > 0 else None,
        bits_per_weight=weights.bits_per_weight or fuzzy.bits_per_weight,
        weight_sqnr_db=None if without_sqnr else weights.sqnr_db,
        weighted_sqnr_db=None if without_sqnr else weights.weighted_sqnr_db,
        without_sqnr=without_sqnr,
        is_tuned=bool(fuzzy.imatrix) or not is_rounded_plainly,
        output_sqnr_db=outputs.sqnr_db,
        output_cosine=outputs.cosine,
        top1_agreement=outputs.top1_agreement if is_language_model else None,
        kl_divergence=outputs.kl_divergence,
        kl_standard_error=outputs.kl_standard_error,
        perplexity_ratio=outputs.perplexity_ratio,
        text=outputs.tokens_digest,
    )


def _why_no_sqnr(weights: WeightsFacts) -> str:
    if wrong := weights.count_of(WRONG):
        return f"{plural(wrong, 'tensor')} wrong"
    if weights.part:
        return f"part {weights.part.index} of {weights.part.count}"
    if weights.verified_fraction is not None and weights.verified_fraction < NEARLY_ALL:
        return f"{units.percent(weights.verified_fraction, decimals=0)} verified"
    return ""


def _origin(origin: Origin) -> Iterator[str]:
    if origin.source_found:
        yield f"The source was found {origin.source_found}."
    if origin.quantized_commit:
        yield f"The model was read at commit {origin.quantized_commit[:SHORT_COMMIT]}."
    if origin.source_commit:
        yield f"The source was read at commit {origin.source_commit[:SHORT_COMMIT]}."


def _worst_layers(weights: WeightsFacts, names: LayerNames) -> Iterator[WorstLayer]:
    """List the worst of each kind of tensor that failed, with or without a figure, and then of the other kinds."""
    failed: dict[str, list[TensorRow]] = {}
    for row in sorted((row for row in weights.tensors or () if row.verdict == WRONG), key=TensorRow.urgency):
        failed.setdefault(kind_of(layer_of(row)), []).append(row)
    for worst, *others in failed.values():
        yield WorstLayer(layer_of(worst), worst.sqnr_db, 1 + len(others), failed=True)
    for layer in weights.worst_layers:
        name = names.place(layer.worst or layer.pattern)
        if layer.sqnr_db is not None and layer.sqnr_db < NOISELESS_DB and kind_of(name) not in failed:
            yield WorstLayer(name, layer.sqnr_db, layer.count)


def _advice(outputs: OutputsFacts) -> Advice | None:
    if not outputs.nodes_to_exclude:
        return None
    rows = [
        (Name(row.node), units.cosine(row.cosine), units.decibels(row.sqnr_db), units.size(row.size_bytes))
        for row in outputs.nodes_to_exclude
    ]
    table = Table(("Also leave in float", "Output cosine", "Output SQNR", "Size"), rows)
    return Advice(tuple(row.node for row in outputs.nodes_to_exclude), without_empty_columns(table))
