"""Runs ONNX models on onnxruntime's CPU provider."""

from __future__ import annotations

from typing import Any

import numpy as np

FATAL_ONLY = 4
NUMPY_TYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(string)": "object",
    **{f"tensor({name})": name for name in ("float16", "bool")},
    **{f"tensor({sign}int{bits})": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


class Backend:
    def __init__(self) -> None:
        import onnxruntime

        self._ort = onnxruntime
        self._session: Any = None
        self._library: str | None = None
        self._outputs: list[str] = []
        onnxruntime.disable_telemetry_events()
        onnxruntime.set_default_logger_severity(FATAL_ONLY)

    def version(self) -> str:
        return str(self._ort.__version__)

    def use_library(self, library: str) -> None:
        self._ort.SessionOptions().register_custom_ops_library(library)
        self._library = library

    def load(
        self, model: str, optimize: bool, threads: int, config: dict[str, str], save: str | None, optional: list[str]
    ) -> None:
        """Load a model. Those of the `optional` outputs that numpy has no type for will not be computed."""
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
        if self._library:
            options.register_custom_ops_library(self._library)
        with open(model, "rb") as file:  # given a path, onnxruntime would look for the data beside it
            self._session = self._ort.InferenceSession(file.read(), options, ["CPUExecutionProvider"])
        self._session.disable_fallback()

        declared = self._session.get_outputs()
        left_out = {info.name for info in declared if info.type not in NUMPY_TYPES}.intersection(optional)
        self._outputs = [info.name for info in declared if info.name not in left_out]

    def run(self, sample: dict[str, Any]) -> dict[str, Any]:
        feeds = {
            info.name: sample[info.name].astype(NUMPY_TYPES.get(info.type, sample[info.name].dtype), copy=False)
            for info in self._session.get_inputs()
            if info.name in sample
        }
        results = self._session.run(self._outputs, feeds)
        return dict(zip(self._outputs, map(_as_array, results), strict=True))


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
