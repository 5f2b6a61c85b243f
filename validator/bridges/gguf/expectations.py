"""States a conversion as what the GGUF judge expects of each tensor, with the mistakes that it should try."""

from __future__ import annotations

from collections.abc import Iterator

from validator.architectures.config import ModelConfig
from validator.architectures.llama_cpp.transforms import COMMON_TRANSFORMS, Transform
from validator.bridges.gguf.by_value import ExpertsAsStored, is_decodable
from validator.bridges.gguf.converter.converted import Converted
from validator.bridges.samples import squeezed
from validator.formats.gguf.expected import Alternative, Expectation
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.tensors.computed import margin_of
from validator.tensors.dtypes import FLOAT, FLOAT16
from validator.tensors.lazy import Array, InMemory, Lazy

CONVERT_AGAIN = "Convert the checkpoint again with a current convert_hf_to_gguf.py, then quantize that file."
# Roundings in the converter's arithmetic. An exponential is within one unit in the last place, which is two of them.
ROUNDINGS_OF_A_TRANSFORM = 4
# The divisors of rotary frequencies come from a float32 power and a blend, which magnifies its error.
ROPE_TOLERANCE = 2.0**-14


def expectation(converted: Converted, stored: TensorInfo, config: ModelConfig, *, is_known: bool) -> Expectation:
    """For an architecture that is not known, any converter's transform is accepted, and a mismatch proves nothing."""
    sources = converted.sources
    computes = not is_known or converted.arithmetic is not None
    # The converter widens BF16 to float32 before it computes, and leaves F16 as it is.
    working_type = FLOAT16 if sources[0].dtype is FLOAT16 else FLOAT
    return Expectation(
        values=_as_stored(converted.values, stored),
        source_name=converted.source_name,
        source_dtype=sources[0].dtype,
        source_bytes=converted.source_bytes,
        is_guessed=not is_known,
        explanation=converted.how,
        alternatives=tuple(_alternatives(converted, stored, config, is_known=is_known)),
        tolerance=ROUNDINGS_OF_A_TRANSFORM * working_type.roundoff if computes else 0,
        margin=margin_of(sources),
    )


def computed_expectation(values: Array) -> Expectation:
    return Expectation(InMemory(values), "config.json", FLOAT, values.nbytes, tolerance=ROPE_TOLERANCE)


def _as_stored(values: Lazy, stored: TensorInfo) -> Lazy:
    """Drop axes of length one where the converter does, as for Mamba's convolution."""
    return values.reshaped(stored.shape) if squeezed(values.shape) == squeezed(stored.shape) else values


def _alternatives(
    converted: Converted, stored: TensorInfo, config: ModelConfig, *, is_known: bool
) -> Iterator[Alternative]:
    if converted.transform:
        yield Alternative(converted.transform.omission, _as_stored(converted.untransformed, stored), hint=CONVERT_AGAIN)
    elif converted.how == "stacked" and converted.values.shape == stored.shape and is_decodable(stored):
        experts = ExpertsAsStored(converted.sources, stored)
        yield Alternative("its experts are not in the checkpoint's order", experts, hint=CONVERT_AGAIN)
    elif len(converted.sources) == 1:
        for transform, values in _other_transforms(converted, stored.name, config):
            description = f"it was {transform.how} as for another architecture"
            yield Alternative(description, values, is_sound=not is_known, hint=CONVERT_AGAIN)


def _other_transforms(converted: Converted, name: str, config: ModelConfig) -> Iterator[tuple[Transform, Lazy]]:
    for transform in COMMON_TRANSFORMS:
        applies = converted.values.shape and transform.covers(name, converted.sources[0].name)
        if applies and (values := transform.apply(converted.values, config)):
            yield transform, values
