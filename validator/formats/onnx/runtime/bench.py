"""Runs a pair's models, and variants of them, on the same samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.file.native import pb
from validator.formats.onnx.runtime.generated import SIZES, CannotGenerate, Generator
from validator.formats.onnx.runtime.input_shapes import Sizes
from validator.formats.onnx.runtime.inputs import required_inputs
from validator.formats.onnx.runtime.lengths import Pin, find_pins
from validator.formats.onnx.runtime.media import media_files, media_samples
from validator.formats.onnx.runtime.probes import Answers, Kind, Probes
from validator.formats.onnx.runtime.process import Runtime
from validator.formats.onnx.runtime.staging import Draft, Staged
from validator.formats.onnx.runtime.texts import default_sample, text_samples
from validator.formats.onnx.schemes.linear import QUARK_DOMAINS
from validator.runners.arrays import Arrays
from validator.runners.failures import Blocked, Cause, RunFailure, blaming
from validator.runners.metrics import Difference, Differences, Tolerance
from validator.runners.samples import Input, Sample, read_samples
from validator.runners.side_files import SideFiles
from validator.runners.spectra import magnitudes, may_be_waveform
from validator.runners.texts import is_text
from validator.tensors.lazy import Array, Lazy

# Each value of a flag twice, with and without padding.
GENERATED_SAMPLES = 4
ONNX_KINDS = tuple(kind for kind in Kind if kind is not Kind.TOKEN_TYPES)

Run = list[Arrays]
"""A model's outputs for each sample."""
RunSample = Callable[[Arrays], Arrays]
"""Runs a loaded model on one sample, or raises RunFailure."""


class SampleSource(NamedTuple):
    """Where the samples come from."""

    given: Path | Iterable[Sample] | None
    """None to make them up."""
    dims: Mapping[str, int]
    side_files: SideFiles
    allows_frozen_axes: bool = False


class Runs(NamedTuple):
    """The outputs of both models, with graph optimizations off."""

    source: Run
    quantized: Run
    staged: Staged
    """The quantized model."""


class OutputPair(NamedTuple):
    name: str
    reference: Array
    other: Array


class Bench:
    def __init__(self, runtime: Runtime, source: OnnxModel | None, quantized: OnnxModel) -> None:
        """A source that is no ONNX model is None here. The quantized model then names the inputs and outputs."""
        self.runtime = runtime
        self.source = source
        self.quantized = quantized
        self.interface = source or quantized
        """The model whose inputs the samples fit, and whose names the outputs go by."""
        self.outputs = _output_names(self.interface)
        self.pins: list[Pin] = []
        self.samples: list[Arrays] = []
        self.is_generated = False
        self.rejection: RunFailure | None = None
        """Why the source failed on some of the made-up samples, which were then left out."""
        self.default_text: Arrays | None = None
        """For a language model, a sample of real text that follows the made-up ones."""
        self.probes: Probes | None = None
        self.source_answers = Answers({}, {})
        self.quantized_answers = Answers({}, {})
        self.waveforms: set[str] = set()
        """The outputs that are compared by their spectra."""
        self._source_names = _renamed_outputs(self.outputs, _output_names(quantized))

    @property
    def compared(self) -> list[str]:
        """The outputs, and then the values that are compared in place of a pinned rounding."""
        return list(dict.fromkeys([*self.outputs, *(pin.before(self.interface) for pin in self.pins)]))

    def run_both(self, samples: SampleSource, *, may_pin: bool) -> Runs:
        """Run the ONNX source, then the quantized model. Raises Blocked, ModelFailed or UsageError."""
        source = self.interface
        self.check_runnable()
        pins = find_pins(source, self.quantized) if may_pin else []
        watched = [name for pin in pins for name in (pin.before(source), pin.after(source))]
        staged_source = self.draft(source).write(watched)
        self.draft(self.quantized)  # refuses unchecked data before anything is loaded
        generator = self.prepare_samples(samples)
        with self.blaming(is_source=True):
            self.load_plain(staged_source)
            expected = self.run_source(self.runtime.run, generator)
        if may_pin and not pins:
            self.probe_source(self.runtime.run, generator, ONNX_KINDS)
        self._pin(pins, expected)
        return self.run_quantized(expected)

    def check_runnable(self) -> None:
        for model in (self.quantized, self.interface):
            custom = next((node for node in model.nodes if node.domain in QUARK_DOMAINS), None)
            if custom and not self.runtime.library:
                raise Blocked(f"{custom.op} is an operator of Quark: name its library with --custom-op-library")
            for wanted in required_inputs(model):
                if not wanted.can_be_fed:
                    raise Blocked(f"the input {wanted.name} is not a tensor of a type that numpy has")
        quantized_inputs = {wanted.name: wanted for wanted in required_inputs(self.quantized)}
        for wanted in required_inputs(self.interface):
            if _became_channels_last(wanted, quantized_inputs.get(wanted.name, wanted)):
                message = f"the input {wanted.name} has its channels last in the quantized model"
                raise Blocked(f"{message}, and first in the source")

    def prepare_samples(self, samples: SampleSource) -> Generator:
        """Write the given samples to disk, and return what makes them up if there are none."""
        generator = Generator(self.interface, self.quantized, samples.dims, samples.side_files.dimensions())
        if samples.allows_frozen_axes:
            generator.use_frozen_shapes()
        given = samples.given
        is_raw = isinstance(given, Path) and (is_text(given) or bool(media_files(given)))
        if is_raw and any(wanted.is_from_encoder for wanted in generator.inputs):
            given = None  # they are the inputs of its encoder
        self.is_generated = given is None
        if isinstance(given, Path) and is_raw and not is_text(given):
            given = media_samples(given, generator, samples.side_files, self.runtime)
        elif isinstance(given, Path) and is_raw:
            given = text_samples(given, generator, samples.side_files, self.runtime)
        elif isinstance(given, Path):
            given = read_samples(given, generator.inputs, samples.side_files.workspace)
        try:
            self.samples = [Arrays.write(self.runtime.new_path(), sample) for sample in given or ()]
        except (RunFailure, CannotGenerate) as error:
            raise Blocked(str(error)) from None
        if self.is_generated and (text := default_sample(generator, samples.side_files, self.runtime)):
            self.default_text = Arrays.write(self.runtime.new_path(), text)
        return generator

    def run_source(self, run: RunSample, generator: Generator) -> Run:
        """Run the source on the given samples, or on made-up ones, which are kept if it accepts them."""
        if not self.is_generated:
            return [run(sample) for sample in self.samples]
        count = GENERATED_SAMPLES if generator.inputs else 1
        attempts = [self._run_generated(run, generator, index) for index in range(count)]
        results = [result for result in attempts if result is not None]
        if self.rejection and not results:
            raise self.rejection
        if self.default_text:
            try:
                results.append(run(self.default_text))
                self.samples.append(self.default_text)
            except RunFailure as failure:  # as a decoder does that takes one token at a time
                if failure.cause is not Cause.RUN:
                    raise
                self.default_text = None
        return results

    def probe_source(self, run: RunSample, generator: Generator, kinds: Sequence[Kind]) -> None:
        """Make the probes, which `run_quantized` then runs too, and put those of some kinds to the loaded source."""
        self.probes = Probes(generator, self.samples, self.runtime.new_path)
        self.source_answers = self.probes.answers(run, kinds)

    def run_quantized(self, expected: Run) -> Runs:
        staged = self.draft(self.quantized).write()
        with self.blaming(is_source=False):
            self.load_plain(staged)
            runs = Runs(expected, self._run_loaded(), staged)
        if self.probes:
            self.quantized_answers = self.probes.answers(self.runtime.run, ONNX_KINDS)
        return runs

    def compare_waveforms_by_spectrum(self, expected: Run) -> None:
        """From now on. The length of a waveform is not fixed, as that of a row of scores is."""
        declared = zip(self.interface.graph.outputs, self.interface.proto.graph.output, strict=True)
        open_ended = {value.name for value, info in declared if not _has_fixed_length(info)}
        outputs = self.read(expected[0]).items()
        self.waveforms = {name for name, values in outputs if name in open_ended and may_be_waveform(values)}

    def blaming(self, *, is_source: bool) -> AbstractContextManager[None]:
        advice = "; the inputs were made up: give samples with --inputs, or sizes under [run.dims]"
        return blaming(is_source=is_source, input_advice=advice if self.is_generated else "")

    def draft(self, model: OnnxModel, replaced: Mapping[Value, Lazy] | None = None) -> Draft:
        """Make an editable copy of a model, with the pins in it if it is one of the pair."""
        draft = Draft(model, self.runtime.new_path(), replaced)
        for pin in self.pins:
            if model in pin.nodes:
                pin.apply(draft)
                draft.add_outputs([pin.before(model)])
        return draft

    def run(
        self, model: Staged, *, optimize: bool = False, avoid_saturation: bool = False, save: Path | None = None
    ) -> Run:
        self.runtime.load(model, optimize=optimize, avoid_saturation=avoid_saturation, save=save)
        return self._run_loaded()

    def pairs(self, reference: Run, other: Run) -> Iterator[OutputPair]:
        """Yield each output of each sample that both runs have."""
        compared = self.compared
        for reference_file, other_file in zip(reference, other, strict=True):
            expected = self.read(reference_file)
            found = self.read(other_file)
            for name in compared:
                if name in expected and name in found:
                    yield OutputPair(name, expected[name], found[name])

    def differences(self, reference: Run, other: Run, tolerance: Tolerance | None = None) -> Differences:
        differences = {name: Difference(tolerance) for name in self.compared}
        for pair in self.pairs(reference, other):
            if pair.name in self.waveforms and pair.reference.shape == pair.other.shape and pair.other.size:
                differences[pair.name].add(magnitudes(pair.reference), magnitudes(pair.other))
            else:
                differences[pair.name].add(pair.reference, pair.other)
        return differences

    def read(self, outputs: Arrays) -> dict[str, Array]:
        return {self._source_names.get(name, name): array for name, array in outputs.items()}

    def _run_loaded(self) -> Run:
        return [self.runtime.run(sample) for sample in self.samples]

    def load_plain(self, model: Staged) -> None:
        try:
            self.runtime.load(model)
        except RunFailure as failure:
            if failure.cause is not Cause.LOAD:
                raise
            self.runtime.load(model, optimize=True)  # some operators have a kernel only once they are fused or folded

    def _run_generated(self, run: RunSample, generator: Generator, index: int) -> Arrays | None:
        """Try one sample at each set of sizes, until the source accepts it."""
        failures: list[RunFailure] = []
        for sizes in self._sizes_to_try(generator):
            try:
                arrays = generator.sample(index, sizes, may_pad=self.source is not None)
                sample = Arrays.write(self.runtime.new_path(), arrays)
                result = run(sample)
            except CannotGenerate as error:
                if not failures:
                    raise Blocked(f"{error}: give samples with --inputs") from None
            except RunFailure as failure:
                if failure.cause is not Cause.RUN:
                    raise
                failures.append(failure)
            else:
                self.samples.append(sample)
                return result
        self.rejection = failures[0]
        return None

    def _sizes_to_try(self, generator: Generator) -> Sequence[Sizes]:
        """A checkpoint gets no made-up cache, unless the model is a decoder that only takes later steps."""
        if self.source is not None:
            return SIZES
        caches = [wanted for wanted in generator.inputs if wanted.is_cache]
        if any(each.is_from_encoder for each in caches) and all(each.rank > 1 for each in caches):
            return [sizes._replace(sequence=1) for sizes in SIZES if sizes.past]
        return [sizes._replace(past=0) for sizes in SIZES]

    def _pin(self, pins: list[Pin], expected: Run) -> None:
        """Add the source's rounded values to each sample, for every later draft to take."""
        if not pins:
            return
        self.pins = pins
        self._source_names |= {pin.before(self.quantized): pin.before(self.interface) for pin in pins}
        for index, outputs in enumerate(expected):
            computed = dict(outputs.items())
            sample = dict(self.samples[index].items())
            sample |= {pin.feed_name(self.interface): computed[pin.after(self.interface)] for pin in pins}
            self.samples[index] = Arrays.write(self.samples[index].path, sample)


def _output_names(model: OnnxModel) -> list[str]:
    return list(dict.fromkeys(value.name for value in model.graph.outputs))


def _has_fixed_length(info: pb.ValueInfoProto) -> bool:
    dims = info.type.tensor_type.shape.dim
    return bool(dims) and dims[-1].dim_value > 0


def _renamed_outputs(source: list[str], quantized: list[str]) -> dict[str, str]:
    """Map new names to lost ones, in order, if there are as many of each."""
    lost = [name for name in source if name not in quantized]
    new = [name for name in quantized if name not in source]
    if len(new) != len(lost):
        return {}
    return dict(zip(new, lost, strict=True))


def _became_channels_last(before: Input, after: Input) -> bool:
    if before.shape is None or before.rank != 4 or before.shape == after.shape:
        return False
    batch, channels, height, width = before.shape
    return after.shape == (batch, height, width, channels)
