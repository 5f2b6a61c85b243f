"""The `outputs` step for a quantized checkpoint: its decoded weights against the source's, both in transformers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from validator.architectures.config import ModelConfig, Setting
from validator.architectures.roles import is_token_embedding
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.network import float_network, shipped_network
from validator.job import Job
from validator.report import StepResult
from validator.rules import outputs as rules
from validator.runners import predictions
from validator.runners.failures import Blocked, blaming
from validator.runners.layered import LAYERED, Network, Prediction
from validator.runners.logits import Tokens
from validator.settings import Settings
from validator.steps.outputs.language import Comparison, Evidence, conclude, evidence_on
from validator.steps.outputs.passages import Passages, Prose, cut, prose_for
from validator.steps.outputs.static_ranges import check_ranges
from validator.steps.outputs.step import run_step
from validator.steps.outputs.trial import Trial, open_trial
from validator.steps.side_files.folder import SideFiles
from validator.steps.side_files.tokenizer import read_tokenizer
from validator.text.child import TextError
from validator.text.encoding import encode

CheckpointJob = Job[Checkpoint, Checkpoint]


def run(job: CheckpointJob) -> StepResult:
    return run_step(job, lambda: _compare(job))


def _compare(job: CheckpointJob) -> StepResult:
    with blaming(is_source=True):
        LAYERED.require()
    source = float_network(job.reference, "source")
    network = shipped_network(job.quantized)
    with open_trial(job) as trial:
        tokens, evidence = source_inputs(trial, job.reference)
        expected = trial.source_in_transformers(source, tokens)
        found = trial.in_transformers(network, tokens, "the model")
        total = Comparison(trial, expected.logits, found.logits)
        evidence.departure = predictions.first_departure(expected.states, found.states)
        evidence.default_verdict += check_ranges(trial, network, found, total)
        if not total.is_finite:
            evidence.departure = predictions.first_not_finite(found.states)
            evidence.not_finite_cause = _overflow(trial, network, expected, evidence.departure)
        return conclude(trial, total, evidence)


def source_files(settings: Settings, source: Checkpoint) -> SideFiles:
    return SideFiles(settings.source_model_dir or source.folder, settings.workspace)


def source_inputs(trial: Trial, source: Checkpoint) -> tuple[tuple[Tokens, ...], Evidence]:
    """Tokenize as the source does. The `auxiliary` step compares the two tokenizers."""
    job = trial.job
    prose = prose_for(job.settings, ModelConfig(source.config).count(Setting.CONTEXT_LENGTH))
    files = source_files(job.settings, source)
    if files.has_vocabulary:
        passages = job.shared.once((prose, files.root), lambda: _tokenize(prose, files))
        return passages.tokens, evidence_on(trial, prose, passages)
    if prose.is_given:
        raise Blocked("the inputs are text, but the source has no tokenizer")
    tables = [tensor.shape[0] for name, tensor in source.tensors.items() if is_token_embedding(name) and tensor.shape]
    tokens = np.random.default_rng(0).integers(max(1, min(tables, default=1)), size=prose.passage_tokens).tolist()
    message = f"the source has no tokenizer, so the verdict rests on {len(tokens):,} random tokens"
    note = rules.INPUTS_GENERATED.at(job.pair.quantized.as_posix(), message, "Put its tokenizer.json beside it.")
    return (tuple(tokens),), Evidence("generated", [note])


def _tokenize(prose: Prose, files: SideFiles) -> Passages:
    tokenizer = read_tokenizer(files)
    try:
        return cut(prose, lambda text: tuple(encode(tokenizer, [text])[0]))
    except TextError as error:
        raise Blocked(f"the source's tokenizer cannot encode the text: {error}") from None


def _overflow(trial: Trial, network: Network, expected: Prediction, block: str | None) -> str:
    """Say so if the declared type alone makes the logits NaN."""
    if not network.is_float16:
        return ""
    tokens = [each.tokens for each in expected.logits]
    widened = trial.in_transformers(replace(network, is_float16=False), tokens, "the model in float32")
    if not Comparison(trial, expected.logits, widened.logits).is_finite:
        return ""
    place = f"a value in {block}" if block else "a value"
    return f": config.json declares float16, and {place} passes 65,504; in float32 all are finite"
