"""Runs a pair's models, and variants of them, on the same samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.runtime.arrays import Arrays
from validator.formats.onnx.runtime.generated import SIZES, CannotGenerate, Generator
from validator.formats.onnx.runtime.metrics import Gap
from validator.formats.onnx.runtime.process import Cause, RunFailure, Runtime
from validator.formats.onnx.runtime.samples import Sample, required_inputs
from validator.formats.onnx.runtime.staging import Draft, Staged
from validator.formats.onnx.schemes.linear import QUARK_DOMAINS
from validator.tensors.lazy import Array

# Each value of a flag twice, with and without padding.
GENERATED_SAMPLES = 4

Run = list[Arrays]
"""A model's outputs for each sample."""
Gaps = dict[str, Gap]
"""By the name of the source's output."""


class Blocked(Exception):
    """The models cannot be compared, and neither is shown to be at fault. The message says why."""


class Failed(Exception):
    """One of the two models did not run to its end."""

    def __init__(self, model: OnnxModel, failure: RunFailure, role: str) -> None:
        verb = {Cause.LOAD: "does not load", Cause.RUN: "fails to run"}.get(failure.cause, "cannot be run")
        super().__init__(f"the {role} {verb}: {failure}")
        self.model, self.cause = model, failure.cause


class Outcome(NamedTuple):
    source: Run
    quantized: Run
    staged: Staged
    """The quantized model."""


class Bench:
    def __init__(self, runtime: Runtime, source: OnnxModel, quantized: OnnxModel) -> None:
        self.runtime, self.source, self.quantized = runtime, source, quantized
        self.samples: list[Arrays] = []
        self.generated = False
        self.unreached: RunFailure | None = None
        """Why the source failed on some of the made-up samples, which were then left out."""
        self.outputs = list(dict.fromkeys(value.name for value in source.graph.outputs))
        theirs = list(dict.fromkeys(value.name for value in quantized.graph.outputs))
        lost, new = [name for name in self.outputs if name not in theirs], [n for n in theirs if n not in self.outputs]
        self._renamed = dict(zip(new, lost, strict=True)) if len(new) == len(lost) else {}

    def both(self, given: Iterable[Sample] | None, dims: Mapping[str, int]) -> Outcome:
        """Run the source, then the quantized model, without graph optimizations. Raises Blocked or Failed."""
        self._check_runnable()
        source, quantized = (self.draft(model).write() for model in (self.source, self.quantized))
        self.samples = [Arrays.write(self.runtime.new_path(), sample) for sample in given or ()]
        self.generated, model = given is None, self.source
        try:
            self._load(source)
            expected = self._generate(dims) if self.generated else self._run_all()
            model = self.quantized
            self._load(quantized)
            return Outcome(expected, self._run_all(), quantized)
        except RunFailure as failure:
            failed = Failed(model, failure, "source" if model is self.source else "quantized model")
            if failure.cause is Cause.UNAVAILABLE:
                raise Blocked(str(failure)) from None
            if model is self.source and failure.cause in (Cause.LOAD, Cause.RUN):
                advice = "; the inputs were made up: give samples with --inputs, or sizes under [run.dims]"
                raise Blocked(f"{failed}{advice * (self.generated and failure.cause is Cause.RUN)}") from None
            raise failed from None

    def _check_runnable(self) -> None:
        for model in (self.quantized, self.source):
            custom = next((node for node in model.nodes if node.domain in QUARK_DOMAINS), None)
            if custom and not self.runtime.library:
                raise Blocked(f"{custom.op} is an operator of Quark: name its library with --custom-op-library")
            for wanted in required_inputs(model):
                if not wanted.can_be_fed:
                    raise Blocked(f"the input {wanted.name} is not a tensor of a type that numpy has")
        theirs = {wanted.name: wanted.shape for wanted in required_inputs(self.quantized)}
        for name, _, shape in required_inputs(self.source):
            if shape and len(shape) == 4 and theirs.get(name) == (shape[0], *shape[2:], shape[1]) != shape:
                raise Blocked(f"the input {name} has its channels last in the quantized model, and first in the source")

    def _load(self, model: Staged) -> None:
        try:
            self.runtime.load(model)
        except RunFailure as failure:
            if failure.cause is not Cause.LOAD:
                raise
            self.runtime.load(model, optimize=True)  # some operators have a kernel only once they are fused or folded

    def _generate(self, dims: Mapping[str, int]) -> Run:
        generator, results, sizes = Generator(self.source, self.quantized, dims), [], list(SIZES)
        for index in range(GENERATED_SAMPLES if generator.inputs else 1):
            failures: list[RunFailure] = []
            for size in sizes:
                try:
                    sample = Arrays.write(self.runtime.new_path(), generator.sample(index, size))
                    results.append(self.runtime.run(sample))
                    self.samples.append(sample)
                    break
                except CannotGenerate as error:
                    if not failures:
                        raise Blocked(f"{error}: give samples with --inputs") from None
                except RunFailure as failure:
                    if failure.cause is not Cause.RUN:
                        raise
                    failures.append(failure)
            else:
                self.unreached = failures[0]
        if self.unreached and not results:
            raise self.unreached
        return results

    def _run_all(self) -> Run:
        return [self.runtime.run(sample) for sample in self.samples]

    def draft(self, model: OnnxModel) -> Draft:
        return Draft(model, self.runtime.new_path())

    def run(self, model: Staged, optimize: bool = False, precise: bool = False, save: Path | None = None) -> Run:
        self.runtime.load(model, optimize, precise, save)
        return self._run_all()

    def read(self, outputs: Arrays) -> dict[str, Array]:
        """One sample's outputs, under the source's names."""
        return {self._renamed.get(name, name): array for name, array in outputs.items()}

    def pairs(self, reference: Run, other: Run) -> Iterator[tuple[str, Array, Array]]:
        for first, second in zip(reference, other, strict=True):
            ours, theirs = self.read(first), self.read(second)
            yield from ((name, ours[name], theirs[name]) for name in self.outputs if name in ours and name in theirs)

    def gaps(self, reference: Run, other: Run, rtol: float = 0.0, atol: float = 0.0) -> Gaps:
        """An output that either run lacks has a gap with no shape."""
        gaps = {name: Gap(rtol, atol) for name in self.outputs}
        for name, ours, theirs in self.pairs(reference, other):
            gaps[name].add(ours, theirs)
        return gaps
