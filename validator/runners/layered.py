"""transformers, a layer at a time: the child knows the architecture, and this process multiplies by the weights.

A matrix is decoded a band of rows at a time, so memory grows with neither the depth nor the width of the model.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from validator.architectures.roles import serves_another_modality
from validator.runners.checkpoints import TRANSFORMERS, without_code
from validator.runners.child import layered_backend
from validator.runners.failures import Cause, RunFailure
from validator.runners.logits import Logits, Tokens
from validator.runners.metrics import RangeUsage
from validator.runners.rounding import Rounding
from validator.runners.worker import Limits, Worker
from validator.system.cores import usable_cores
from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import Array, Box, Lazy, Window, boxes, moved, release_buffers, slices, whole

# On several threads, transformers would put several questions to us at once.
LAYERED = replace(
    TRANSFORMERS, script=layered_backend, environment={**TRANSFORMERS.environment, "HF_DEACTIVATE_ASYNC_LOAD": "1"}
)
# Values of a matrix that are multiplied at a time. BLAS rearranges the activations anew for each band.
BAND = 2**21


@dataclass(frozen=True)
class Network:
    """A language model as transformers knows it, however it is stored."""

    config: Mapping[str, Any]
    tensors: Mapping[str, Lazy]
    """By their names in a float checkpoint."""
    is_float16: bool = False
    """It computes in float16 rather than in float32."""
    input_roundings: Mapping[str, Rounding] = field(default_factory=dict)
    """By the name of the matrix that the input is multiplied with."""
    cache_roundings: Mapping[tuple[int, str], Rounding] = field(default_factory=dict)
    """By the block's number, and `k` or `v`."""
    heads: Mapping[str, Lazy] = field(default_factory=dict)
    """What to multiply by in place of a tied embedding, where a file stores it a second time."""


@dataclass
class Prediction:
    logits: list[Logits] = field(default_factory=list)
    """For each passage."""
    states: dict[str, Path] = field(default_factory=dict)
    """What each block gave on the first passage, as an .npy file."""
    usage: dict[str, RangeUsage] = field(default_factory=dict)
    """By the name of each static scale."""


class Transformers:
    """The child process, which serves one network after another. `predict` raises RunFailure."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self.version = ""
        self._folder = folder
        self._worker = Worker(LAYERED, folder, limits)
        self._threads = ThreadPoolExecutor(usable_cores())

    def close(self) -> None:
        self._worker.stop()
        self._threads.shutdown(cancel_futures=True)

    def predict(
        self, network: Network, passages: Sequence[Tokens], results: Path, progress: Callable[[float], None]
    ) -> Prediction:
        """Run a network on each passage. `results` is an empty folder for the files of the prediction."""
        if not self._worker.is_running:
            self._worker.start()
            self.version = self._worker.ask(Cause.UNAVAILABLE, "version")
        self._worker.restart_clock()
        prediction = Prediction()

        def advance(done: float) -> None:
            progress((len(prediction.logits) + done) / len(passages))

        answers = _Answers(network, prediction, results, self._threads, advance)
        self._load(network, answers)
        for index, tokens in enumerate(passages):
            path = results / f"logits-{index}"
            request = {"tokens": tokens, "logits": str(path), "rounds_cache": bool(network.cache_roundings)}
            width = self._converse(Cause.RUN, answers, "predict", request)
            prediction.logits.append(Logits(tokens, width, path))
        return prediction

    def _load(self, network: Network, answers: _Answers) -> None:
        (self._folder / "config.json").write_text(json.dumps(without_code(dict(network.config))), encoding="ascii")
        request = {
            "folder": str(self._folder),
            "shapes": {name: tensor.shape for name, tensor in network.tensors.items()},
            "dtype": "float16" if network.is_float16 else "float32",
        }
        missing = self._converse(Cause.LOAD, answers, "load", request)
        if needed := [name for name in missing if not serves_another_modality(name)]:
            raise RunFailure(Cause.LOAD, f"it has no {needed[0]}")

    def _converse(self, cause: Cause, answers: _Answers, task: str, request: Mapping[str, Any]) -> Any:
        """Begin a task, and answer its questions until it has a result."""
        question_file = self._folder / layered_backend.QUESTION_FILE
        answer_file = self._folder / layered_backend.ANSWER_FILE
        for file in (question_file, answer_file):  # left by a child that died
            file.unlink(missing_ok=True)
        reply = self._worker.ask(cause, task, **request)
        while "question" in reply:
            try:
                given = [np.load(question_file, allow_pickle=False)] if question_file.exists() else []
                question_file.unlink(missing_ok=True)
                answer = getattr(answers, reply.pop("question"))(*given, **reply)
                if answer is not None:
                    np.save(answer_file, answer)
                del given, answer
            except BaseException:
                self._worker.stop()  # its task waits for good
                raise
            reply = self._worker.ask(cause, "resume")
        return reply["result"]


@dataclass(frozen=True)
class _Answers:
    """A method for each question that the child asks."""

    network: Network
    prediction: Prediction
    results: Path
    threads: ThreadPoolExecutor
    advance: Callable[[float], None]

    def read(self, name: str, place: list[int]) -> Array:
        tensor = _part(self.network.tensors[name], place)
        return _decode(tensor, whole(tensor.shape))

    def gather(self, rows: Array, name: str, place: list[int]) -> Array:
        table = _part(self.network.tensors[name], place)
        length, width = table.shape
        if not 0 <= rows.min() <= rows.max() < length:
            raise RunFailure(Cause.RUN, f"{name} has {length:,} rows, and row {rows.max():,} is looked up")
        found = {row: _decode(table, ((row, row + 1), (0, width))) for row in np.unique(rows).tolist()}
        return np.concatenate([found[row] for row in rows.flat]).reshape(*rows.shape, width)

    def multiply(self, inputs: Array, name: str, place: list[int]) -> Array:
        matrix = _part(self.network.heads.get(name) or self.network.tensors[name], place)
        outputs, width = matrix.shape
        if inputs.shape[-1] != width or not width:
            raise RunFailure(Cause.RUN, f"{name} takes {width:,} values, and is given {inputs.shape[-1]:,}")
        rows = self._rounded(inputs, self.network.input_roundings.get(name)).reshape(-1, width)
        result = np.empty((len(rows), outputs), np.float32)
        step = max(1, BAND // width)

        def multiply_band(start: int) -> None:
            stop = min(start + step, outputs)
            with np.errstate(all="ignore"):  # each thread has its own
                np.matmul(rows, _decode(matrix, ((start, stop), (0, width))).T, out=result[:, start:stop])

        for _ in (self.threads.map if outputs > step else map)(multiply_band, range(0, outputs, step)):
            pass
        return result.reshape(*inputs.shape[:-1], outputs)

    def cache(self, values: Array, layer: int, part: str) -> Array:
        return self._rounded(values, self.network.cache_roundings.get((layer, part)))

    def watch(self, state: Array, name: str, done: float) -> None:
        if not self.prediction.logits:
            states = self.prediction.states
            np.save(states.setdefault(name, self.results / f"state-{len(states)}.npy"), state)
        self.advance(done)

    def _rounded(self, values: Array, rounding: Rounding | None) -> Array:
        if rounding is None or not values.size:
            return values
        if rounding.static is None:
            return rounding.apply(values)
        name = rounding.static.name
        try:
            np.broadcast_to(rounding.static.scale, values.shape)
        except ValueError:
            raise RunFailure(Cause.UNAVAILABLE, f"the shape of {name} does not fit its activation's") from None
        return rounding.apply(values, self.prediction.usage.setdefault(name, rounding.new_usage()))


def _part(tensor: Lazy, place: list[int]) -> Lazy:
    """Index the first axes."""
    if not place:
        return tensor
    shape = tensor.shape[len(place) :]
    return Window(tensor, (*((index, index + 1) for index in place), *whole(shape))).reshaped(shape)


def _decode(tensor: Lazy, box: Box) -> Array:
    """Read a box as float32, in pieces that stay in the cache while they are decoded."""
    values = np.empty([stop - start for start, stop in box], np.float32)
    for piece in boxes(values.shape):
        values[slices(piece)] = as_float32(tensor.full(moved(piece, box)))
    release_buffers()
    return values
