"""A GGUF model against its float GGUF, both in llama.cpp. This needs no torch."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from validator.formats.gguf.checks.outputs.llama_file import LlamaFile, digest
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.file.writer import write_with_keys
from validator.formats.gguf.tokenizer import CHAT_TEMPLATE, TOKENS
from validator.job import Job
from validator.report import Finding, Severity, StepResult, first_few
from validator.runners import predictions
from validator.runners.failures import Cause, RunFailure
from validator.runners.logits import Logits
from validator.steps.outputs.language import Comparison, Evidence, conclude, evidence_on, without_logits
from validator.steps.outputs.passages import Passages, default_text, prose_for
from validator.steps.outputs.runtime_term import diverges, is_negligible
from validator.steps.outputs.step import run_step
from validator.steps.outputs.text import chat_finding, check_chat, check_tokens
from validator.steps.outputs.trial import Trial, open_trial

# Keys that do not enter the computation of the logits of given tokens.
_INERT_KEYS = ("general.", "quantize.", "split.", "tokenizer.")


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    return run_step(job, lambda: _compare(job))


def _compare(job: Job[GgufModel, GgufModel]) -> StepResult:
    with open_trial(job) as trial:
        source = LlamaFile(trial, job.reference, is_source=True)
        model = LlamaFile(trial, job.quantized)
        prose = prose_for(job.settings, source.context_length)
        passages = source.passages(prose)
        expected = source.predict(passages)
        evidence = evidence_on(trial, prose, passages)
        if model.text_digest != source.text_digest:
            evidence.findings += _check_text(source, model, passages, evidence)
            if any(model.tokenize(text, parse_special=False) != tokens for text, tokens in passages.items):
                return without_logits(evidence.findings, "the models get other tokens, so their logits do not compare")
        found = model.predict(passages)
        total = Comparison(trial, expected, found)
        if total.is_finite:
            _check_keys(trial, source, model, passages, found, evidence)
        return conclude(trial, total, evidence)


def _check_text(source: LlamaFile, model: LlamaFile, passages: Passages, evidence: Evidence) -> list[Finding]:
    """One llama.cpp reads both files, so any difference is the model's."""
    vocabulary = dict(enumerate(source.metadata.texts(TOKENS) or ()))
    texts = {"the text": "\n".join(passage.text for passage in passages.items), "the default text": default_text()}
    findings: list[Finding] = []
    if CHAT_TEMPLATE in source.metadata:
        try:
            texts["a chat"] = source.chat()
            findings += _check_chat(texts["a chat"], model)
        except RunFailure as failure:
            evidence.undone.append(f"the chat prompts were not compared: {failure}")
    differences = (
        finding
        for what, text in texts.items()
        for finding in check_tokens(what, source.tokenize(text), model.tokenize(text), lambda t: vocabulary.get(t, ""))
    )
    return [*islice(differences, 1), *findings]


def _check_chat(expected: str, model: LlamaFile) -> Iterator[Finding]:
    try:
        yield from check_chat(expected, model.chat(), Severity.ERROR)
    except RunFailure as failure:
        if failure.cause is not Cause.RUN:
            raise
        yield chat_finding(f"a chat works with the source, but not with this model: {failure}", Severity.ERROR)


def _check_keys(
    trial: Trial, source: LlamaFile, model: LlamaFile, passages: Passages, found: list[Logits], evidence: Evidence
) -> None:
    """Run the model's weights under the source's keys. The kernels are the same, so only a key can change a logit."""
    keys = [key for key in {**source.metadata, **model.metadata} if not key.startswith(_INERT_KEYS)]
    changed = [key for key in keys if digest(source.metadata, key.__eq__) != digest(model.metadata, key.__eq__)]
    if not changed:
        evidence.runtime_kl = 0.0
        return
    twin = trial.scratch / "twin.gguf"
    try:
        trial.require_room(model.model.size)
        write_with_keys(twin, model.model, source.metadata)
        expected = trial.in_llama(twin, passages.items, "its weights under the source's keys")
    except RunFailure as failure:
        evidence.undone.append(f"what the change of {first_few(changed)} does could not be measured: {failure}")
        return
    runtime = predictions.divergence(expected, found)
    evidence.runtime_kl = runtime.mean
    if not is_negligible(runtime, expected):
        hint = f"Give {first_few(changed)} the source's value."
        evidence.default_verdict.append(diverges(runtime, "the same weights under the source's keys", hint))
