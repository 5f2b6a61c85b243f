"""What holds whatever a converter does, and so also for an architecture that is not known.

Converters reorder the rows or the columns of a matrix, transpose it, and scale it. None does so to both axes, so each
row or each column stays parallel to one of the source's. None reorders the embedding, whose rows are the tokens.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from validator.architectures.llama_cpp.operations import span
from validator.bridges.gguf.by_value import is_decodable, match_by_value
from validator.bridges.gguf.converter.conversion import Conversion
from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.file.reader import EMBEDDING, GgufModel
from validator.report import Finding
from validator.rules.weights import WEIGHT_MISMATCH
from validator.tensors.lazy import CHUNK, Array, Lazy, Taken, boxes, release_buffers
from validator.tensors.tensor import Tensor

SAMPLED_LINES = 8
# A cosine. Keeping only the signs of normal values leaves sqrt(2 / pi) = 0.8, and no GGUF type keeps less.
PARALLEL = 0.7
_FINAL_NORM = "output_norm.weight"
_HINT = "Check that this is the checkpoint that was converted, then convert it again."


def foreign_matrices(conversion: Conversion, model: GgufModel, sources: Sequence[Tensor]) -> Iterator[Finding]:
    """Report each matrix that no converter could have made of the one that its name points to, or of any other."""
    if _may_be_rotated(conversion, model):
        return
    suspects = []
    for name, converted in conversion.tensors.items():
        tensor = model.tensors.get(name)
        if tensor is None or tensor.shape != converted.values.shape or not is_decodable(tensor):
            continue
        if converted.how in ("split", "merged"):  # that too is a guess
            continue
        if len(tensor.shape) < 2 or not SAMPLED_LINES <= min(tensor.shape[-2:]) <= tensor.shape[-1] <= CHUNK:
            continue
        stored, source = _first_matrix(codecs.values_of(tensor)), _first_matrix(converted.values)
        if name == EMBEDDING:
            if _share_in_place(stored, source) < 1 / 2:
                message = f"its rows are not those of the same tokens in {converted.name}"
                yield WEIGHT_MISMATCH.at(name, message, _HINT)
        elif not _is_related(stored, source):
            suspects.append(tensor)
        release_buffers()
    elsewhere = dict(match_by_value(suspects, sources))
    for tensor in suspects:
        if tensor.name not in elsewhere:
            source_name = conversion.tensors[tensor.name].name
            message = f"neither its rows nor its columns are those of {source_name}, in any order or at any scale"
            yield WEIGHT_MISMATCH.at(tensor.name, message, _HINT)


def _may_be_rotated(conversion: Conversion, model: GgufModel) -> bool:
    """To rotate a model, as QuaRot does, the gains are first folded into the matrices, which leaves them all 1."""
    norm = model.tensors.get(_FINAL_NORM)
    source = conversion.tensors.get(_FINAL_NORM)
    if norm is None or source is None or not is_decodable(norm) or max(norm.size, source.sources[0].size) > CHUNK:
        return False
    return bool(np.all(codecs.values_of(norm).array() == 1) and np.ptp(source.values.array()) > 0)


def _first_matrix(values: Lazy) -> Lazy:
    rows, columns = values.shape[-2:]
    for axis in range(len(values.shape) - 2):
        values = span(values, axis, 0, 1)
    return values.reshaped((rows, columns))


def _spread(length: int) -> Array:
    return np.linspace(0, length - 1, SAMPLED_LINES).astype(int)


def unit_rows(lines: Array) -> Array:
    """Scale each row to length 1. One that is zero, or not finite, becomes zero."""
    lines = lines.astype(np.float64)
    with np.errstate(all="ignore"):
        lines /= np.linalg.norm(lines, axis=1, keepdims=True)
    lines[~np.isfinite(lines)] = 0
    return lines


def _sampled_rows(matrix: Lazy) -> Array:
    return unit_rows(np.concatenate([span(matrix, 0, row, row + 1).array() for row in _spread(matrix.shape[0])]))


def _share_in_place(stored: Lazy, source: Lazy) -> float:
    ours, theirs = _sampled_rows(stored), _sampled_rows(source)
    telling = ours.any(axis=1) & theirs.any(axis=1)
    cosines = np.sum(ours * theirs, axis=1)[telling]
    return float(np.mean(np.abs(cosines) > PARALLEL)) if len(cosines) else 1


def _is_related(stored: Lazy, source: Lazy) -> bool:
    if _share_in_place(stored, source) > 0:
        return True
    rows = _sampled_rows(stored)
    if any(np.abs(unit_rows(source.full(box)) @ rows.T).max() > PARALLEL for box in boxes(source.shape)):
        return True
    sampled = Taken(stored, 1, _spread(stored.shape[1]))
    columns = unit_rows(np.concatenate([sampled.full((box[0], (0, SAMPLED_LINES))) for box in boxes(stored.shape)]).T)
    return _has_column_along(source, np.vstack([columns, rows]) if rows.shape == columns.shape else columns)


def _has_column_along(matrix: Lazy, directions: Array) -> bool:
    products = np.zeros((len(directions), matrix.shape[1]))
    squares = np.zeros(matrix.shape[1])
    for box in boxes(matrix.shape):
        part = matrix.full(box).astype(np.float64)
        products += directions[:, slice(*box[0])] @ part
        squares += np.square(part).sum(axis=0)
    return bool(np.any(np.abs(products) > PARALLEL * np.sqrt(squares)))
