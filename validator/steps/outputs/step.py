"""The one `outputs` step. A format brings the comparison; what stops it, and `--max-kl`, are dealt with here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from validator.job import Job, Model
from validator.report import StepName, StepResult
from validator.report.facts.outputs import OutputsFacts
from validator.rules import outputs as rules
from validator.runners.failures import Blocked, Cause, ModelFailed
from validator.steps.outputs.bounds import check_max_kl
from validator.steps.outputs.figures import not_run
from validator.system.errors import ReadError

STEP = StepName.OUTPUTS
_RULE_BY_CAUSE = {Cause.LOAD: rules.MODEL_DOES_NOT_LOAD, Cause.LIMIT: rules.INFERENCE_LIMIT_EXCEEDED}


def run_step(job: Job[Model, Model], compare: Callable[[], StepResult]) -> StepResult:
    """Call `compare`, and turn whatever stops it into a finding or into work left undone. Neither is a pass."""
    try:
        return _held_to_max_kl(job, compare())
    except ModelFailed as failure:
        model = job.reference if failure.is_source else job.quantized
        rule = _RULE_BY_CAUSE.get(failure.cause, rules.INFERENCE_FAILED)
        return StepResult(STEP, (rule.at(model.path.as_posix(), str(failure)),), not_run(str(failure)))
    except Blocked as blocked:
        return StepResult.blocked(STEP, str(blocked))
    except ReadError as error:
        return StepResult.blocked(STEP, f"a model's data cannot be read: {error.message}")
    except OSError as error:
        return StepResult.blocked(STEP, f"temporary files cannot be written: {error.strerror}")


def report_progress(job: Job[Model, Model], done: float, detail: str = "") -> None:
    job.progress(f"{job.pair.quantized.as_posix()}: {STEP}{detail}", done)


def weights_step_failed(job: Job[Model, Model]) -> bool:
    return any(step.step == StepName.WEIGHTS and step.ok is False for step in job.earlier)


def _held_to_max_kl(job: Job[Model, Model], result: StepResult) -> StepResult:
    facts = result.facts_as(OutputsFacts)
    if facts is None or facts.inputs is None:  # no outputs were compared, which is reported as such
        return result
    for finding in check_max_kl(job.pair.quantized.as_posix(), facts, job.settings.run):
        error_message = facts.error_message or f"{finding.subject}: {finding.message}"
        facts = replace(facts, is_valid=False, error_message=error_message)
        result = replace(result, findings=(*result.findings, finding), facts=facts)
    return result
