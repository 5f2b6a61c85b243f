"""The script of the child process that runs models. It imports nothing from this package.

Requests and replies are JSON. Arrays travel in files, one `.npy` after another.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np

FATAL_ONLY = 4
MAX_ERROR_CHARACTERS = 100_000
NUMPY_TYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(string)": "object",
    **{f"tensor({name})": name for name in ("float16", "bool")},
    **{f"tensor({sign}int{bits})": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


class Server:
    """Each public method answers the requests that name it as their `action`."""

    def __init__(self) -> None:
        import onnxruntime

        self._ort = onnxruntime
        self._session: Any = None
        onnxruntime.disable_telemetry_events()
        onnxruntime.set_default_logger_severity(FATAL_ONLY)

    def version(self) -> str:
        return str(self._ort.__version__)

    def register(self, library: str) -> None:
        self._ort.SessionOptions().register_custom_ops_library(library)

    def load(
        self, model: str, optimize: bool, threads: int, config: dict[str, str], save: str | None, library: str | None
    ) -> None:
        self._session = None
        levels = self._ort.GraphOptimizationLevel
        options = self._ort.SessionOptions()
        options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = FATAL_ONLY
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        if save:
            options.optimized_model_filepath = save
        if library:
            options.register_custom_ops_library(library)
        with open(model, "rb") as file:  # given a path, onnxruntime would look for the data beside it
            self._session = self._ort.InferenceSession(file.read(), options, ["CPUExecutionProvider"])
        self._session.disable_fallback()

    def run(self, names: list[str], inputs: str, outputs: str, optional: list[str]) -> list[str]:
        """Write the outputs, less those of the `optional` ones that numpy has no type for, and return their names."""
        with open(inputs, "rb") as file:
            given = {name: np.load(file, allow_pickle=False) for name in names}
        feeds = {
            info.name: given[info.name].astype(NUMPY_TYPES.get(info.type, given[info.name].dtype), copy=False)
            for info in self._session.get_inputs()
            if info.name in given
        }
        declared = self._session.get_outputs()
        left_out = {info.name for info in declared if info.type not in NUMPY_TYPES}.intersection(optional)
        wanted = [info.name for info in declared if info.name not in left_out]
        results = self._session.run(wanted, feeds)
        with open(outputs, "wb") as file:
            for result in results:
                np.save(file, _as_array(result), allow_pickle=False)
        return wanted


def _as_array(result: Any) -> Any:
    """Turn an output into one array. A sequence or a map, such as ZipMap makes, gives its values in order."""
    if result is None:
        result = ()
    elif isinstance(result, dict):
        result = [result[key] for key in sorted(result)]
    elif isinstance(result, list):
        result = [_as_array(item) for item in result]
        if len({part.shape for part in result}) > 1:
            result = np.concatenate(result, axis=None)
    array = np.asarray(result)
    if array.dtype == object:
        return array.astype(str)
    return array


def start() -> Callable[[bytes], bytes]:
    server = Server()

    def answer(message: bytes) -> bytes:
        request = json.loads(message)
        try:
            reply = {"result": getattr(server, request.pop("action"))(**request)}
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            text = f"{type(error).__name__}: {error}"
            reply = {"error": text[:MAX_ERROR_CHARACTERS], "system": isinstance(error, OSError)}
        return json.dumps(reply).encode()

    return answer
