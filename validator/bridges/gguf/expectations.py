"""States a conversion as what the GGUF judge expects of each tensor, with the mistakes that it should try."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

from validator.architectures.config import ModelConfig
from validator.architectures.llama_cpp.transforms import COMMON_TRANSFORMS
from validator.bridges.gguf.by_value import ExpertsAsStored, is_decodable
from validator.bridges.gguf.converter.conversion import Conversion
from validator.bridges.gguf.converter.converted import Converted
from validator.bridges.samples import squeezed
from validator.formats.gguf.expected import Expectation
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.tensors.dtypes import FLOAT, FLOAT16
from validator.tensors.lazy import Lazy
from validator.tensors.tensor import Tensor
from validator.weights.pair import Hypothesis

CONVERT_AGAIN = "Convert the checkpoint again with a current convert_hf_to_gguf.py, then quantize that file."
# Roundings in the converter's arithmetic. An exponential is within one unit in the last place, which is two of them.
ROUNDINGS_OF_A_TRANSFORM = 4
# The divisors of rotary frequencies come from a float32 power and a blend, which magnifies its error.
ROPE_TOLERANCE = 2.0**-14


def expectations_of(conversion: Conversion, model: GgufModel) -> dict[str, Expectation]:
    """Say what each tensor of the file should hold, if the conversion makes it."""
    stored = model.tensors
    made = conversion.tensors
    found = {name: _expect(made[name], stored[name], conversion) for name in made if name in stored}
    for name, values in conversion.computed.items():
        if name in stored:
            table = Tensor("config.json", FLOAT, values.shape, values.tobytes())
            found[name] = Expectation(table.name, table, (table,), tolerance=ROPE_TOLERANCE)
    return found


def _expect(converted: Converted, stored: TensorInfo, conversion: Conversion) -> Expectation:
    """For an architecture that is not known, any converter's transform is accepted, and a mismatch proves nothing."""
    is_guessed = not conversion.is_known
    # The converter widens BF16 to float32 before it computes, and leaves F16 as it is.
    working_type = FLOAT16 if converted.dtype is FLOAT16 else FLOAT
    expectation = replace(
        converted,
        mistakes=partial(_mistakes, converted, stored, conversion),
        is_guessed=is_guessed,
        alternatives=tuple(_as_for_others(converted, stored, conversion.config).values()) if is_guessed else (),
        tolerance=ROUNDINGS_OF_A_TRANSFORM * working_type.roundoff if is_guessed or converted.arithmetic else 0,
    )
    # The converter drops axes of length one, as of Mamba's convolution.
    return expectation.reshaped(stored.shape) if squeezed(converted.shape) == squeezed(stored.shape) else expectation


def _mistakes(converted: Converted, stored: TensorInfo, conversion: Conversion) -> Iterator[Hypothesis]:
    wrong = _as_for_others(converted, stored, conversion.config) if conversion.is_known else {}
    if converted.transform:
        wrong[converted.transform.omission] = converted.untransformed
    elif converted.how == "stacked" and converted.shape == stored.shape and is_decodable(stored):
        wrong["its experts are not in the checkpoint's order"] = ExpertsAsStored(converted.sources, stored)
    for sentence, values in wrong.items():
        yield Hypothesis(expected=values.reshaped(converted.shape), sentence=sentence, hint=CONVERT_AGAIN)


def _as_for_others(converted: Converted, stored: TensorInfo, config: ModelConfig) -> dict[str, Lazy]:
    """Give what the converters of other architectures make of a tensor that this one leaves as it is."""
    if converted.transform or len(converted.sources) > 1 or not converted.shape:
        return {}
    transforms = (each for each in COMMON_TRANSFORMS if each.covers(stored.name, converted.sources[0].name))
    made = ((each.how, each.apply(converted.values, config)) for each in transforms)
    fitting = ((how, values) for how, values in made if values and prod(values.shape) == converted.size)
    return {f"it was {how} as for another architecture": values for how, values in fitting}
