"""Step 1: did the tokenizer, configs and other side files come along unchanged?"""

from validator.formats import Model
from validator.report import StepResult
from validator.steps.job import Job


def run(job: Job[Model]) -> StepResult:
    return StepResult.not_applicable("auxiliary", "this step is not written yet")
