"""A Hugging Face checkpoint as the source of an ONNX model, run through transformers in a child process."""

from __future__ import annotations

from pathlib import Path

from validator.formats.onnx.runtime.bench import Bench, Run, Runs, SampleSource
from validator.formats.onnx.runtime.generated import Generator
from validator.formats.onnx.runtime.language import is_cache_output
from validator.formats.onnx.runtime.probes import Kind
from validator.runners.arrays import Arrays
from validator.runners.checkpoints import TRANSFORMERS, stage
from validator.runners.failures import Blocked, Cause


def run_against_checkpoint(bench: Bench, folder: Path, samples: SampleSource) -> Runs:
    """Run the checkpoint, then the ONNX model. Raises Blocked, ModelFailed or UsageError.

    The bench's outputs are narrowed to those that the checkpoint gives too.
    """
    with bench.blaming(is_source=True):
        TRANSFORMERS.require()
    bench.check_runnable()
    staged = stage(folder, samples.side_files.workspace, bench.runtime.new_path())
    generator = bench.prepare_samples(samples)
    with bench.blaming(is_source=True):
        expected = _run(bench, staged, generator)
    if not expected[0].names:
        raise Blocked(f"no output of the model, such as {bench.outputs[0]}, is named like one of the checkpoint's")
    bench.outputs = expected[0].names
    return bench.run_quantized(expected)


def _run(bench: Bench, staged: Path, generator: Generator) -> Run:
    inputs = [wanted.name for wanted in generator.inputs]
    outputs = [name for name in bench.outputs if not is_cache_output(name)]
    with bench.runtime.other_worker(TRANSFORMERS) as worker:
        worker.ask(Cause.LOAD, "load", folder=str(staged), inputs=inputs, outputs=outputs)

        def run(sample: Arrays) -> Arrays:
            return worker.run(sample, bench.runtime.new_path())

        expected = bench.run_source(run, generator)
        bench.probe_source(run, generator, [kind for kind in Kind if kind is not Kind.TWO_STEPS])
        return expected
