"""The figures of the `outputs` step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from validator.formats.onnx.checks.outputs.breakdown import Parts
from validator.formats.onnx.runtime import language
from validator.formats.onnx.runtime.bench import Bench, Runs
from validator.report.facts.outputs import OutputsFacts
from validator.runners.divergence import Divergence
from validator.runners.logits import Tokens
from validator.runners.metrics import Differences
from validator.steps.outputs.figures import of_outputs, sqnr_db, with_divergence, worst
from validator.steps.outputs.outcome import Outcome


def basic_facts(bench: Bench, differences: Differences, outcome: Outcome) -> OutputsFacts:
    facts = of_outputs({name: differences[name] for name in bench.outputs}, outcome)
    inputs = "generated" if bench.is_generated else "given"
    return replace(facts, inputs=inputs, num_samples=len(bench.samples), onnxruntime=bench.runtime.version)


def with_spectra(facts: OutputsFacts, bench: Bench, differences: Differences) -> OutputsFacts:
    details = tuple(
        replace(detail, spectrum_sqnr_db=sqnr_db(differences[detail.name]))
        if detail.name in bench.waveforms
        else detail
        for detail in facts.output_details
    )
    return replace(facts, output_details=details)


def with_breakdown(facts: OutputsFacts, parts: Mapping[str, Parts]) -> OutputsFacts:
    details = tuple(
        replace(
            detail,
            twin_sqnr_db=sqnr_db(parts[detail.name].from_twin),
            weights_sqnr_db=sqnr_db(parts[detail.name].weights),
            activations_sqnr_db=sqnr_db(parts[detail.name].activations),
            unexplained_sqnr_db=sqnr_db(parts[detail.name].unexplained),
        )
        for detail in facts.output_details
    )
    return replace(facts, output_details=details, twin_sqnr_db=worst(detail.twin_sqnr_db for detail in details))


def with_optimized(facts: OutputsFacts, differences: Differences, fusions: Mapping[str, int]) -> OutputsFacts:
    details = tuple(
        replace(detail, optimized_sqnr_db=sqnr_db(differences.get(detail.name))) for detail in facts.output_details
    )
    return replace(facts, output_details=details, fusions=fusions)


def with_language_measures(facts: OutputsFacts, bench: Bench, runs: Runs, differences: Differences) -> OutputsFacts:
    """For a language model, add the KL divergence, and take the top-1 agreement from the logits alone."""
    logits = language.logits_output(bench.interface, differences)
    if logits is None:
        return facts
    divergence = Divergence()
    seen: list[Tokens] = []
    for sample, expected, found in zip(bench.samples, runs.source, runs.quantized, strict=True):
        if bench.default_text and sample.path != bench.default_text.path:
            continue
        reference, other = (bench.read(outputs).get(logits) for outputs in (expected, found))
        if reference is None or other is None or reference.shape != other.shape:
            continue
        is_text = bench.default_text is not None or not bench.is_generated
        arrays = dict(sample.items())
        tokens = arrays.get("input_ids", np.zeros(0, int))
        following = language.next_tokens(tokens, reference) if is_text else None
        mask = arrays.get("attention_mask")
        kept = np.ones(reference.shape[:-1], bool)
        if mask is not None and mask.shape == kept.shape:
            kept = mask != 0
        divergence.add(reference[kept], other[kept], None if following is None else following[kept])
        seen.append(tuple(tokens.reshape(-1).tolist()))
    return with_divergence(facts, divergence, seen)
