"""Inputs that a sequence model meets in use and that samples seldom hold: padding, a filled cache, a long text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.runtime.generated import CannotGenerate, Generator, as_mask, table_rows
from validator.formats.onnx.runtime.input_shapes import Sizes
from validator.runners.arrays import Arrays
from validator.runners.failures import Cause, RunFailure
from validator.runners.samples import Input, Sample
from validator.tensors.lazy import Array

# With fewer, there is nothing to keep and to change.
FEWEST_TOKENS = 4
STEP_TOKENS = 8
# How far a long text goes past the window or the switch that it is to test.
MAX_TOKENS_PAST = 256
# The scores of one layer's attention take gibibytes at this length, which is just past the usual window of 4,096.
MAX_LONG_TOKENS = 4096 + MAX_TOKENS_PAST
MAX_LONG_LOGITS = 2**28
TYPE_IDS = "token_type_ids"
_PAST = re.compile("^past(?:_key_values)?")


class Kind(Enum):
    PADDING = auto()
    """Two samples that differ only where the mask hides them."""
    LEFT_PADDING = auto()
    LATER_TOKENS = auto()
    """Two samples that begin alike."""
    TOKEN_TYPES = auto()
    """One text without and with token types, for a model that takes none."""
    TWO_STEPS = auto()
    """One text at once, and its last token on the cache of the others."""
    LONG = auto()


@dataclass(frozen=True, eq=False)
class Probe:
    kind: Kind
    samples: tuple[Arrays, ...]
    kept: Array
    """For each row and position, whether the outputs there are compared."""
    detail: str = ""

    def part_of(self, output: Array) -> Array:
        """Take what is compared of an output. One that has no value for each position is taken whole."""
        if output.ndim > 1 and output.shape[:2] == self.kept.shape:
            part: Array = output[self.kept]
            return part
        is_second_step = self.kind is Kind.TWO_STEPS and output.ndim > 1 and output.shape[1] == 1 and output.ndim < 4
        return output[:, 0] if is_second_step else output


class Answers(NamedTuple):
    """What one model made of the probes."""

    outputs: dict[Probe, list[Arrays]]
    failures: dict[Probe, RunFailure]


class Probes:
    def __init__(self, generator: Generator, samples: Sequence[Arrays], new_path: Callable[[], Path]) -> None:
        """Derive what can be from the longest of the first samples, and make the rest up."""
        self.caveats: list[str] = []
        self._generator = generator
        self._inputs = generator.inputs
        self._new_path = new_path
        self._tokens = next((each for each in self._inputs if each.name.endswith("input_ids")), None)
        self._mask = next((each for each in self._inputs if each.is_mask and each.rank == 2), None)
        self.items: list[Probe] = []
        if (self._tokens or self._mask) and samples:
            sample = dict(max(samples[:8], key=lambda each: each.path.stat().st_size).items())
            self.items = [*self._padded(sample), *self._changed_tokens(sample), *self._two_steps(), *self._long()]

    def answers(self, run: Callable[[Arrays], Arrays], kinds: Sequence[Kind] = tuple(Kind)) -> Answers:
        """Put the probes to a loaded model."""
        answers = Answers({}, {})
        for probe in (each for each in self.items if each.kind in kinds):
            try:
                outputs = [run(sample) for sample in probe.samples]
                if probe.kind is Kind.TWO_STEPS:
                    outputs[1] = run(self._next_step(probe, outputs[1]))
                answers.outputs[probe] = outputs
            except RunFailure as failure:
                answers.failures[probe] = failure
                if failure.cause is not Cause.RUN:  # the process is gone
                    break
        return answers

    def _probe(self, kind: Kind, kept: Array, *samples: Sample, detail: str = "") -> Probe:
        return Probe(kind, tuple(Arrays.write(self._new_path(), sample) for sample in samples), kept, detail)

    def _padded(self, sample: Sample) -> Iterator[Probe]:
        """Hide half of the last row of a batch."""
        mask = self._mask
        if mask is None or not np.isin(sample[mask.name], (0, 1)).all() or not sample[mask.name].size:
            return
        sample = self._as_batch(sample)
        attends = as_mask(mask, sample[mask.name].astype(bool))
        hidden_inputs = [
            each
            for each in self._inputs
            if _is_content(each) and (each.is_from_encoder) == mask.is_from_encoder
            if sample[each.name].shape[:2] == attends.shape
        ]
        positions = np.flatnonzero(attends[-1])
        if len(positions) < FEWEST_TOKENS or not hidden_inputs:
            return
        sides = {Kind.PADDING: positions[len(positions) // 2 :]}
        # A decoder cannot see padding on the right anyway. Fused attention takes only a length, and none on the left.
        if self._is_decoder and not self._generator.has_fused_attention:
            sides[Kind.LEFT_PADDING] = positions[: len(positions) // 2]
        for kind, hidden in sides.items():
            kept = attends.copy()
            kept[-1, hidden] = False
            padded = {**sample, mask.name: as_mask(mask, kept).astype(sample[mask.name].dtype)}
            changed = {each.name: _shuffled(sample[each.name], attends & ~kept) for each in hidden_inputs}
            yield self._probe(kind, kept, padded, padded | changed)

    def _changed_tokens(self, sample: Sample) -> Iterator[Probe]:
        tokens = sample[self._tokens.name] if self._tokens else np.zeros(0)
        if self._tokens is None or tokens.ndim != 2 or tokens.shape[1] < FEWEST_TOKENS:
            return
        attends = np.ones(tokens.shape, bool)
        if self._mask and not self._mask.is_from_encoder and sample[self._mask.name].shape == tokens.shape:
            attends = as_mask(self._mask, sample[self._mask.name].astype(bool))
        early = attends & (attends.cumsum(axis=1) <= attends.sum(axis=1, keepdims=True) // 2)
        if self._is_decoder:
            changed = {**sample, self._tokens.name: _shuffled(tokens, attends & ~early)}
            yield self._probe(Kind.LATER_TOKENS, early, sample, changed)
        elif not any(each.is_type_ids for each in self._inputs):
            plain = {name: values for name, values in sample.items() if name != TYPE_IDS}
            yield self._probe(
                Kind.TOKEN_TYPES, attends, plain, {**plain, TYPE_IDS: (attends & ~early).astype(np.int64)}
            )

    def _two_steps(self) -> Iterator[Probe]:
        outputs = {value.name for value in self._generator.source.graph.outputs}
        caches = [each.name for each in self._inputs if each.is_cache and each.rank > 1]
        if not caches or not all(_PAST.sub("present", name) in outputs for name in caches):
            return
        whole = self._made_up(STEP_TOKENS)
        if whole is not None:
            kept = np.arange(STEP_TOKENS)[None] == STEP_TOKENS - 1
            yield self._probe(Kind.TWO_STEPS, kept, whole, self._step(whole, slice(STEP_TOKENS - 1)))

    def _step(self, whole: Sample, tokens: slice) -> Sample:
        """Cut a step out of a text. The mask covers the cache too."""
        step = dict(whole)
        for each in self._inputs:
            if not each.is_from_encoder and whole[each.name].shape[-1:] == (STEP_TOKENS,) and each.rank <= 3:
                step[each.name] = whole[each.name][..., slice(tokens.stop) if each.is_mask else tokens]
        return step

    def _next_step(self, probe: Probe, first_outputs: Arrays) -> Arrays:
        step = self._step(dict(probe.samples[0].items()), slice(STEP_TOKENS - 1, STEP_TOKENS))
        present = dict(first_outputs.items())
        for each in self._inputs:
            if each.is_cache and each.rank > 1:
                step[each.name] = present.get(_PAST.sub("present", each.name), step[each.name])
            elif each.is_cache and each.numpy_type is bool:
                step[each.name] = np.ones_like(step[each.name])
        return Arrays.write(self._new_path(), step)

    def _long(self) -> Iterator[Probe]:
        stated = self._generator.stated
        if self._tokens is None or not stated.switches:
            return
        limit = stated.max_tokens or MAX_LONG_TOKENS
        vocabulary = table_rows(self._generator.source, self._tokens)
        for key, start in stated.switches:
            length = min(limit, start + min(start, MAX_TOKENS_PAST))
            if length <= start:
                continue
            if length > MAX_LONG_TOKENS or length * vocabulary > MAX_LONG_LOGITS:
                self.caveats.append(
                    f"no input was longer than the {key} of {start:,}, which would take too much memory"
                )
            elif (sample := self._made_up(length)) is not None:
                kept = np.arange(length)[None] >= start
                yield self._probe(Kind.LONG, kept, sample, detail=f"past the {key} of {start:,} tokens")

    def _made_up(self, length: int) -> Sample | None:
        """Make one row of so many tokens with an empty cache, if the model takes that."""
        try:
            sample = self._generator.sample(1, Sizes(batch=1, sequence=length, past=0), may_pad=False)
        except CannotGenerate:
            return None
        is_empty = all(not sample[each.name].size for each in self._inputs if each.is_own_cache)
        return sample if self._tokens and sample[self._tokens.name].shape == (1, length) and is_empty else None

    def _as_batch(self, sample: Sample) -> Sample:
        """Double a sample of one row, if the model takes a batch."""
        batched = [each for each in self._inputs if each.rank > 1]
        if all(each.shape and isinstance(each.shape[0], str) and len(sample[each.name]) == 1 for each in batched):
            return {name: np.repeat(values, 2, 0) if values.ndim > 1 else values for name, values in sample.items()}
        return sample

    @property
    def _is_decoder(self) -> bool:
        return any(each.is_cache or each.is_from_encoder for each in self._inputs) or self._generator.stated.is_causal


def _is_content(wanted: Input) -> bool:
    return not (wanted.is_mask or wanted.is_cache or wanted.is_type_ids or "pos" in wanted.name)


def _shuffled(values: Array, where: Array) -> Array:
    """Put other values of the same row in these places, so that all stay valid."""
    return np.where(where.reshape(where.shape + (1,) * (values.ndim - 2)), np.roll(values, 1, axis=1), values)
