"""Texts as the inputs of an ONNX model, tokenized with its tokenizer.json."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from validator.formats.onnx.runtime.generated import CannotGenerate, Generator, as_mask, table_rows
from validator.formats.onnx.runtime.input_shapes import Sizes
from validator.formats.onnx.runtime.probes import TYPE_IDS
from validator.formats.onnx.runtime.process import Runtime
from validator.runners.failures import Cause, RunFailure
from validator.runners.samples import Input, Sample, unreadable_inputs
from validator.runners.side_files import SideFiles
from validator.runners.texts import TOKENIZERS, Text, Tokens, read_texts
from validator.steps.outputs.passages import default_text
from validator.system.errors import ReadError, UsageError
from validator.system.files import open_model_file
from validator.tensors.lazy import Array

# What BERT and its kin can take. A language model's logits for this many tokens are already some 100 MB.
MAX_TOKENS = 512


def text_samples(path: Path, generator: Generator, side_files: SideFiles, runtime: Runtime) -> Iterator[Sample]:
    """Yield a sample for each line. Raises UsageError, or RunFailure if the tokenizer cannot be run."""
    return _samples(read_texts(path, side_files.workspace), path, generator, side_files, runtime, MAX_TOKENS)


def default_sample(generator: Generator, side_files: SideFiles, runtime: Runtime) -> Sample | None:
    """Make a sample of the default text, if the model generates text and its tokenizer is there."""
    if generator.stated.is_causal and side_files.find("tokenizer.json"):
        # What lies past a window is tried apart, so that it stands out against the samples.
        length = min([MAX_TOKENS, *(start for _, start in generator.stated.switches)])
        with suppress(UsageError, RunFailure, CannotGenerate):
            return next(_samples([[default_text()]], Path(), generator, side_files, runtime, length))
    return None


def _samples(
    texts: list[Text], path: Path, generator: Generator, side_files: SideFiles, runtime: Runtime, length: int
) -> Iterator[Sample]:
    token_inputs = _token_inputs(generator, path)
    fixed_lengths = [wanted.shape[-1] for wanted in token_inputs if wanted.shape]
    limits = [length, generator.stated.max_tokens, *fixed_lengths]
    max_tokens = min(limit for limit in limits if isinstance(limit, int))
    encoded = [tokens for tokens in _tokenize(texts, max_tokens, path, side_files, runtime) if tokens.ids]
    if not encoded:
        raise unreadable_inputs(path, "the tokenizer makes no token of it")
    for tokens in encoded:
        yield _sample(tokens, token_inputs, generator)


def _token_inputs(generator: Generator, path: Path) -> list[Input]:
    """Return the inputs that take token ids. Raises UsageError if the model needs what text cannot give."""
    for wanted in generator.inputs:
        follows_from_text = wanted.is_mask or wanted.is_cache or wanted.rank <= 1
        if wanted.dtype.is_float and not follows_from_text:
            raise UsageError(f"{path.as_posix()} is text, but the model also takes {wanted.name!r}: give .npz samples.")
    candidates = [wanted for wanted in generator.inputs if _may_be_token_ids(wanted)]
    if named := [wanted for wanted in candidates if wanted.name.lower().endswith("input_ids")]:
        return named
    if not candidates:
        raise UsageError(f"{path.as_posix()} is text, but the model has no input for token ids: give .npz samples.")
    return [max(candidates, key=lambda wanted: table_rows(generator.source, wanted))]


def _may_be_token_ids(wanted: Input) -> bool:
    has_other_role = wanted.is_mask or wanted.is_type_ids
    return wanted.dtype.is_integer and wanted.rank in (1, 2) and not has_other_role


def _tokenize(texts: list[Text], max_tokens: int, path: Path, side_files: SideFiles, runtime: Runtime) -> list[Tokens]:
    tokenizer = side_files.find("tokenizer.json")
    if tokenizer is None:
        raise UsageError(f"{path.as_posix()} is text, but there is no tokenizer.json beside the model or its source.")
    try:
        with closing(open_model_file(tokenizer, side_files.workspace)) as file:
            real_path = str(file.path)
        with runtime.other_worker(TOKENIZERS) as worker:
            encoded = worker.ask(Cause.LOAD, "encode", tokenizer=real_path, texts=texts, max_tokens=max_tokens)
    except (ReadError, RunFailure) as error:
        if isinstance(error, RunFailure) and error.cause is Cause.UNAVAILABLE:
            raise
        raise RunFailure(Cause.UNAVAILABLE, f"{tokenizer.name} cannot tokenize the text: {error}") from None
    return [Tokens(**tokens) for tokens in encoded]


def _sample(tokens: Tokens, token_inputs: list[Input], generator: Generator) -> Sample:
    """Start from a made-up sample with an empty cache and all flags off, and put the tokens in."""
    sample = generator.sample(1, Sizes(batch=1, sequence=len(tokens.ids), past=0), may_pad=False)
    row_length = sample[token_inputs[0].name].shape[-1]
    for wanted in generator.inputs:
        made_up = sample[wanted.name]
        is_per_token = made_up.shape[-1:] == (row_length,)
        if wanted in token_inputs:
            sample[wanted.name] = _padded(tokens.ids, made_up)
        elif is_per_token and wanted.is_mask:
            sample[wanted.name] = as_mask(wanted, _padded([1] * len(tokens.ids), made_up))
        elif is_per_token and wanted.is_type_ids:
            sample[wanted.name] = _padded(tokens.type_ids, made_up)
    if any(tokens.type_ids) and not any(wanted.is_type_ids for wanted in generator.inputs):
        sample[TYPE_IDS] = _padded(tokens.type_ids, sample[token_inputs[0].name])  # only a checkpoint will take them
    return sample


def _padded(row: list[int], like: Array) -> Array:
    """Put the row into every row of an array of zeros, for models with a fixed length or batch size."""
    array = np.zeros_like(like)
    length = min(len(row), like.shape[-1])
    array[..., :length] = np.array(row[:length])
    return array
