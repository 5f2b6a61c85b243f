"""The `outputs` step for a GGUF model and its checkpoint.

llama.cpp runs the file, and transformers the checkpoint and the twin: the checkpoint with the file's decoded weights.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from validator.bridges.gguf.twin import Twin, twin_of
from validator.formats.gguf.checks.outputs.llama_file import LlamaFile, metadata_to_run
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.file.types import F32
from validator.formats.gguf.tokenizer import CHAT_TEMPLATE
from validator.formats.safetensors.checks.outputs import source_files, source_inputs
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.network import float_network
from validator.job import Job
from validator.report import Finding, Severity, StepResult
from validator.rules import outputs as rules
from validator.runners import predictions
from validator.runners.divergence import Divergence
from validator.runners.failures import Blocked, Cause, RunFailure
from validator.runners.logits import Logits
from validator.runners.rounding import Rounding
from validator.steps.outputs.language import LOGITS, Comparison, Evidence, conclude, evidence_on, without_logits
from validator.steps.outputs.passages import Passages, default_text, prose_for
from validator.steps.outputs.runtime_term import diverges, is_negligible
from validator.steps.outputs.step import run_step
from validator.steps.outputs.text import CONVERSATION, chat_finding, check_chat, check_tokens
from validator.steps.outputs.thresholds import ONE_BIT
from validator.steps.outputs.trial import Trial, open_trial
from validator.steps.side_files.tokenizer import read_tokenizer
from validator.tensors.dtypes import BFLOAT16, INT8
from validator.tensors.encoded import Grid
from validator.text.child import TextError
from validator.text.encoding import encode
from validator.text.stored_templates import DEFAULT_TEMPLATE
from validator.text.templates import render
from validator.text.tokenizer import Tokenizer

GgufJob = Job[GgufModel, Checkpoint]

# llama.cpp has its own way with a space after a special token and with runs of spaces, each worth a token or two.
TOLERATED_TOKENS = 0.1
# What a checkpoint is served in. A runtime that is nearer to the twin than this arithmetic would be is not wrong.
SERVED = Rounding(Grid(BFLOAT16))
# The coarsest rounding of activations in llama.cpp's integer kernels, that of the K types.
INTEGER_KERNELS = Rounding(Grid(INT8), group=256)
# Two draws of one rounding differ by far less than this factor, over some hundred positions.
CLEARLY = 2
# A template with one of these depends on what llama-server passes it: today's date, or that thinking is on.
_SET_BY_THE_SERVER = re.compile("strftime_now|date_string|enable_thinking")


def run(job: GgufJob) -> StepResult:
    return run_step(job, lambda: _compare(job))


def _compare(job: GgufJob) -> StepResult:
    metadata_to_run(job.quantized, "quantized model")
    with open_trial(job) as trial:
        try:
            file = LlamaFile(trial, job.quantized)
            prose = prose_for(job.settings, file.context_length)
            passages = file.passages(prose)
            found = file.predict(passages)
        except Blocked as blocked:
            return _without_llama(trial, job, str(blocked))
        evidence = evidence_on(trial, prose, passages)
        _check_text(job, file, passages, evidence)
        try:
            source = float_network(job.reference, "source")
            expected = trial.source_in_transformers(source, passages.tokens)
            total = Comparison(trial, expected.logits, found)
        except Blocked as blocked:
            return without_logits([*evidence.findings, *_not_finite(found)], f"llama.cpp runs the model, but {blocked}")
        try:
            twin = twin_of(source, job.reference, job.quantized)
            decoded = trial.in_transformers(twin.network, passages.tokens, "the decoded weights")
            evidence.departure = predictions.first_departure(expected.states, decoded.states)
            if total.is_finite:
                _RuntimeTerm(trial, file, passages, twin, decoded.logits, evidence).judge(found, total)
        except Blocked as blocked:
            evidence.undone.append(f"rounding cannot be told from a fault: {blocked}")
        return conclude(trial, total, evidence)


def _without_llama(trial: Trial, job: GgufJob, reason: str) -> StepResult:
    """Measure what the weights cost. The file's keys are not tried, so this is never the whole of the step."""
    try:
        source = float_network(job.reference, "source")
        twin = twin_of(source, job.reference, job.quantized)
        if twin.doubt:
            raise Blocked(twin.doubt)
        tokens, evidence = source_inputs(trial, job.reference)
        expected = trial.source_in_transformers(source, tokens)
        decoded = trial.in_transformers(twin.network, tokens, "the decoded weights")
    except Blocked as blocked:
        raise Blocked(f"{reason}; and {blocked}") from None
    evidence.departure = predictions.first_departure(expected.states, decoded.states)
    evidence.undone.append(f"only the decoded weights were run, not the file itself: {reason}")
    return conclude(trial, Comparison(trial, expected.logits, decoded.logits), evidence)


def _not_finite(logits: list[Logits]) -> Iterator[Finding]:
    if predictions.has_nan(logits):
        yield rules.OUTPUT_NOT_FINITE.at(LOGITS, "llama.cpp gives NaN", "Convert and quantize the checkpoint again.")


def _check_text(job: GgufJob, file: LlamaFile, passages: Passages, evidence: Evidence) -> None:
    files = source_files(job.settings, job.reference)
    if not files.has_vocabulary:
        evidence.undone.append("the source has no tokenizer to compare llama.cpp's token ids with")
        return
    own_text = "\n".join(passage.text for passage in passages.items) if evidence.inputs == "given" else None
    try:
        evidence.findings += job.shared.once(
            (files.root, file.text_digest, own_text), lambda: _text_findings(read_tokenizer(files), file, own_text)
        )
    except (TextError, RunFailure, Blocked) as error:
        evidence.undone.append(f"the token ids and the chat prompt were not compared: {error}")


def _text_findings(tokenizer: Tokenizer, file: LlamaFile, own_text: str | None) -> list[Finding]:
    texts = {"the default text": default_text(), **({"the given text": own_text} if own_text else {})}
    pairs = zip(texts.items(), encode(tokenizer, list(texts.values())), strict=True)
    differences = (
        finding
        for (what, text), ids in pairs
        for finding in check_tokens(what, ids, file.tokenize(text), tokenizer.text, TOLERATED_TOKENS)
    )
    findings = sorted(differences, key=lambda finding: finding.severity.rank)[:1]
    expected = render(tokenizer, CONVERSATION)
    if expected is None:
        return findings

    template = tokenizer.templates[DEFAULT_TEMPLATE]
    is_own_template = (file.metadata.text(CHAT_TEMPLATE) or "").strip() == template.strip()
    severity = Severity.WARNING if is_own_template else Severity.ERROR
    try:
        prompt = file.chat()
    except RunFailure as failure:
        if failure.cause is not Cause.RUN:
            raise
        return [*findings, chat_finding(f"llama-server cannot format a chat: {failure}", severity)]
    if not _SET_BY_THE_SERVER.search(template):
        bos = tokenizer.text(tokenizer.roles.get("bos_token", ""))  # the server leaves it to the tokenizer
        findings += check_chat(expected.removeprefix(bos), prompt.removeprefix(bos), severity)
    # Any special token of the prompt that llama.cpp spells out instead shows here.
    special = [token for token in encode(tokenizer, [prompt], framed=False)[0] if token in tokenizer.added]
    if not set(special) <= set(found := file.tokenize(prompt)):
        found_special = [token for token in found if token in special]
        findings += check_tokens("the special tokens of a chat", special, found_special, tokenizer.text)
    return findings


@dataclass(frozen=True)
class _RuntimeTerm:
    """llama.cpp against the twin. Each further run is made only if the last left a difference to explain."""

    trial: Trial
    file: LlamaFile
    passages: Passages
    twin: Twin
    expected: list[Logits]
    evidence: Evidence

    def judge(self, found: list[Logits], total: Comparison) -> None:
        """Raises Blocked or ModelFailed."""
        runtime = self._measure(found)
        if is_negligible(runtime, self.expected):
            return
        is_nearer_to_source = ONE_BIT * total.divergence.mean < runtime.mean
        if self.twin.doubt or (is_nearer_to_source and not self.twin.is_known):
            self.evidence.runtime_kl = None
            raise Blocked(self.twin.doubt or "it is not known what the converter did to the weights")
        rounding, margin, arithmetic = SERVED, 1, "bfloat16"
        try:
            runtime = self._in_float32() or runtime
        except RunFailure as failure:
            self.trial.caveats.append(f"llama.cpp's integer kernels may hide a small fault: {failure}")
            rounding, margin, arithmetic = INTEGER_KERNELS, ONE_BIT, "8-bit"
        if is_negligible(runtime, self.expected):
            return
        floor = self._cost_of(rounding)
        limit = margin * floor.upper_quartile
        if runtime.upper_quartile <= limit:
            return
        hint = "Compare the file's keys with config.json, above all the rotary ones, and convert it again."
        beside = f", where {arithmetic} arithmetic would cost {floor.mean:.2g}"
        finding = diverges(runtime, "transformers on the same weights", hint, beside)
        # With experts, rounding costs most at the few positions where it tips a choice, which only the mean shows.
        is_clear = runtime.upper_quartile > CLEARLY * limit and runtime.mean > floor.mean
        if not (is_clear or runtime.upper_quartile > ONE_BIT**2 * limit):
            message = f"{finding.message}; a quarter of the positions differ by more, but too little to show a fault"
            finding = rules.OUTPUT_UNEXPLAINED.at(LOGITS, message, hint)
        self.evidence.default_verdict.append(finding)

    def _measure(self, found: list[Logits]) -> Divergence:
        runtime = predictions.divergence(self.expected, found)
        self.evidence.runtime_kl = runtime.mean
        return runtime

    def _in_float32(self) -> Divergence | None:
        """Take llama.cpp's own rounding of activations out, unless the file gives it no cause for any."""
        tensors = self.file.model.tensors.values()
        if all(tensor.type == F32 for tensor in tensors):
            return None
        widened = self.trial.scratch / "widened.gguf"
        self.trial.require_room(sum(F32.block_bytes * tensor.size for tensor in tensors))
        try:
            self.trial.llama().widen(self.file.path, widened)
            return self._measure(self.trial.in_llama(widened, self.passages.items, "a float32 copy"))
        finally:
            widened.unlink(missing_ok=True)

    def _cost_of(self, rounding: Rounding) -> Divergence:
        network = self.twin.network
        rounded = replace(network, input_roundings=dict.fromkeys(network.tensors, rounding))
        logits = self.trial.in_transformers(rounded, self.passages.tokens, "the decoded weights with rounded inputs")
        return predictions.divergence(self.expected, logits.logits)
