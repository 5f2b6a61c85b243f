"""`quantvet self-test`: see each step pass a sound model and fail a damaged one."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import click

import validator
from validator import registry
from validator.api.run import run_check
from validator.cli.one_step import ONNX_LOG
from validator.cli.sample_models import Fault, write_quantized, write_source
from validator.cli.streams import emit
from validator.plan.options import Options
from validator.report import StepName
from validator.system.errors import UsageError
from validator.system.paths import typed_path

_QUANT_CONFIG = '{"exclude": ["*.bias"]}'
_TARGET = "tensorrt"
# For each step, a fault that it must catch.
_FAULTS = {
    StepName.INTEGRITY: Fault.TRUNCATED,
    StepName.FUZZY: Fault.NOT_QUANTIZED,
    StepName.AUXILIARY: Fault.SIDE_FILE_CHANGED,
    StepName.METADATA: Fault.OUTPUT_RENAMED,
    StepName.MD5: Fault.BIAS_CHANGED,
    StepName.INVARIANTS: Fault.SCALE_NAN,
    StepName.WEIGHTS: Fault.WEIGHT_TRANSPOSED,
    StepName.GRAPH: Fault.BIAS_SUBTRACTED,
    StepName.TARGET: Fault.ASYMMETRIC,
    StepName.OUTPUTS: Fault.BIAS_SUBTRACTED,
}


class Trial(NamedTuple):
    claim: str
    held: bool


@click.command("self-test")
@click.option("--libggml", metavar="PATH", help="Also check the GGUF codecs against this library of llama.cpp's.")
@click.option("--quick", is_flag=True, help="With --libggml, skip the slow encoders that Python has no match for.")
def self_test(libggml: str | None, quick: bool) -> int:
    """See each step pass and fail on small models."""
    if libggml is not None and not os.path.exists(typed_path(libggml)):
        raise UsageError(f"--libggml is {libggml}, which does not exist.")
    can_run = find_spec("onnxruntime") is not None
    ok = True
    with tempfile.TemporaryDirectory(prefix="quantvet-") as folder:
        for trial in _trials(Path(folder), can_run=can_run):
            ONNX_LOG.line("self-test", f"{trial.claim}: {_word(trial.held)}")
            ok &= trial.held
    if not can_run:
        ONNX_LOG.line("self-test", "outputs was not tested: onnxruntime is not installed")
    if libggml is not None:
        from validator.cli.ggml import self_test as codecs_agree

        ok &= codecs_agree(typed_path(libggml), quick=quick)
    emit(f"exported symbols self-test (__all__): {_word(ok)}")
    return 0 if ok else 1


def _word(held: bool) -> str:
    return "ok" if held else "FAIL"


def _trials(root: Path, *, can_run: bool) -> Iterator[Trial]:
    steps = [step.name for step in registry.STEPS if can_run or step.name is not StepName.OUTPUTS]
    source = write_source(root / "source")
    sound = write_quantized(root / "sound")
    broken = {step: write_quantized(root / step, _FAULTS[step]) for step in steps}

    of_sound = _verdicts(sound, source, run=can_run)
    for step, model in broken.items():
        of_broken = _verdicts(model, source, run=step is StepName.OUTPUTS)
        yield Trial(f"{step} passes a sound model", of_sound[step] is True)
        yield Trial(f"{step} fails a damaged one ({_FAULTS[step]})", of_broken[step] is False)
    for step, passes_sound in _verdicts_of_functions(sound, source).items():
        passes_broken = _verdicts_of_functions(broken[step], source)[step]
        yield Trial(f"the function for {step} agrees", passes_sound and not passes_broken)
    yield Trial("every exported name is there", all(hasattr(validator, name) for name in validator.__all__))


def _verdicts(model: Path, source: Path, *, run: bool) -> dict[str, bool | None]:
    options = Options(
        paths=(str(model),),
        source=str(source),
        quant_config=_QUANT_CONFIG,
        targets=(_TARGET,),
        run=run,
        workspace=source.parents[1],
    )
    return {step.step: step.ok for step in run_check(options).models[0].steps}


def _verdicts_of_functions(model: Path, source: Path) -> dict[StepName, bool]:
    results = {
        StepName.FUZZY: validator.get_fuzzy_node_op_summary(model),
        StepName.AUXILIARY: validator.check_auxiliary_files_copied(source.parent, model.parent),
        StepName.METADATA: validator.check_model_metadata_equal_except_quantization(source, model),
        StepName.MD5: validator.check_non_quantized_initializers_md5_unchanged(source, model, _QUANT_CONFIG),
    }
    return {step: result["ok"] for step, result in results.items()}
