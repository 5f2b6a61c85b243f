"""The twin of a GGUF model: its checkpoint, with the file's decoded weights put in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from validator.architectures.llama_cpp.operations import span
from validator.architectures.roles import is_output_head
from validator.bridges.gguf.by_value import is_decodable
from validator.bridges.gguf.converter.conversion import Conversion, conversion_of
from validator.bridges.gguf.converter.restore import restore
from validator.bridges.gguf.converter.unknown import PARALLEL, unit_rows
from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.file.reader import EMBEDDING, OUTPUT, GgufModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.runners.failures import Blocked
from validator.runners.layered import Network
from validator.tensors.lazy import Array, Lazy, Taken

# Over so many columns, a row of two bits is still nearer to its own source than to any other.
COMPARED_COLUMNS = 256
# Matching all rows with all rows is quadratic. No attention matrix, which is what converters reorder, has more.
MAX_REORDERED_ROWS = 2**15
ROWS_AT_A_TIME = 256
# A reordering moves most rows, while coarse rounding may spoil a few.
IN_PLACE_SHARE = 0.95


class Twin(NamedTuple):
    network: Network
    doubt: str | None
    """Why it may not have the weights that llama.cpp computes with."""
    is_known: bool
    """The converter of its architecture is known."""


def twin_of(source: Network, checkpoint: Checkpoint, model: GgufModel) -> Twin:
    """Raises Blocked."""
    if odd := next((tensor for tensor in model.tensors.values() if not is_decodable(tensor)), None):
        raise Blocked(f"{odd.name} is of type {odd.type.name}, which cannot be decoded")
    conversion = conversion_of(checkpoint, model)
    rounded = [name for name, tensor in model.tensors.items() if tensor.type.is_quantized]
    # Whatever an unknown converter did to a tensor that it left in float, the checkpoint has the values it began with.
    stored = {
        name: codecs.values_of(model.tensors[name]) for name in (model.tensors if conversion.is_known else rounded)
    }
    tensors = restore(conversion, {name: values for name, values in stored.items() if name != OUTPUT})
    heads = dict(_heads(conversion, stored, source.tensors, model))
    lost = [name for name in rounded if name not in conversion.tensors]
    if not conversion.is_known:
        ordered = {name: _in_order_of(source.tensors[name], values) for name, values in tensors.items()}
        lost += [name for name, values in ordered.items() if values is None]
        tensors = {name: values for name, values in ordered.items() if values}
    doubt = f"it is not known what the converter did to {lost[0]}" if lost else None
    return Twin(
        replace(source, tensors={**source.tensors, **heads, **tensors}, heads=heads), doubt, conversion.is_known
    )


def _heads(
    conversion: Conversion, stored: Mapping[str, Lazy], sources: Mapping[str, Lazy], model: GgufModel
) -> Iterator[tuple[str, Lazy]]:
    """Give llama.cpp's head under each name that transformers may use for its own, since either may tie it."""
    name = OUTPUT if OUTPUT in model.tensors else EMBEDDING
    if name not in stored:
        return
    for own_name, head in restore(conversion, {name: stored[name]}).items():
        copies = (other for other, values in sources.items() if is_output_head(other.removesuffix(".weight")))
        yield from ((each, head) for each in (own_name, *copies) if sources[each].shape == head.shape)


def _in_order_of(source: Lazy, stored: Lazy) -> Lazy | None:
    """Undo any reordering of a matrix's rows, or give None if they are not the source's rows."""
    rows = int(np.prod(source.shape[:-1]))
    expected, found = (_left_part(each, min(rows, MAX_REORDERED_ROWS)) for each in (source, stored))
    telling = expected.any(axis=1)
    if np.mean(np.sum(expected * found, axis=1)[telling] > PARALLEL) > IN_PLACE_SHARE:
        return stored
    if len(source.shape) != 2 or rows > MAX_REORDERED_ROWS:
        return None
    starts = range(0, rows, ROWS_AT_A_TIME)
    order = np.concatenate([(expected[start : start + ROWS_AT_A_TIME] @ found.T).argmax(axis=1) for start in starts])
    is_match = np.all(np.sum(expected * found[order], axis=1)[telling] > PARALLEL)
    return Taken(stored, 0, order) if is_match and len(set(order[telling])) == np.count_nonzero(telling) else None


def _left_part(values: Lazy, rows: int) -> Array:
    width = values.shape[-1]
    matrix = values.reshaped((int(np.prod(values.shape[:-1])), width))
    bands = (span(matrix, 0, start, min(rows, start + ROWS_AT_A_TIME)) for start in range(0, rows, ROWS_AT_A_TIME))
    return np.concatenate([unit_rows(band.array()[:, :COMPARED_COLUMNS]).astype(np.float32) for band in bands])
