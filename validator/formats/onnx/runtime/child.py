"""The process that runs models. It is started by path, and imports nothing from this package.

It reads one JSON request a line and writes one JSON reply a line. Arrays travel in files, one `.npy` after another.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from typing import Any

OUT_OF_MEMORY = 77
"""The exit status after the memory limit was passed, on systems that let the allocation itself succeed."""
FATAL_ONLY = 4
NUMPY_TYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(string)": "object",
    **{f"tensor({name})": name for name in ("float16", "bool")},
    **{f"tensor({sign}int{bits})": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def confine(memory: int | None) -> None:
    if sys.platform == "win32":
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if memory and sys.platform == "linux":
        # Unlike RLIMIT_AS, this leaves out libraries and address space that is only reserved.
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = memory if hard == resource.RLIM_INFINITY else min(memory, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def watch(parent: int, memory: int | None) -> None:
    """End with the parent, even if that was killed. macOS ignores memory limits, so hold its peak to one here."""
    while os.getppid() == parent:
        if memory and sys.platform == "darwin":
            import resource

            if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > memory:
                os._exit(OUT_OF_MEMORY)
        time.sleep(0.1)
    os._exit(1)


class Server:
    def __init__(self) -> None:
        import numpy
        import onnxruntime

        self.np: Any = numpy
        self.ort = onnxruntime
        self.session: Any = None
        onnxruntime.disable_telemetry_events()
        onnxruntime.set_default_logger_severity(FATAL_ONLY)

    def register(self, library: str) -> None:
        self.ort.SessionOptions().register_custom_ops_library(library)

    def load(
        self, model: str, optimize: bool, threads: int, config: dict[str, str], save: str | None, library: str | None
    ) -> None:
        self.session = None
        options, levels = self.ort.SessionOptions(), self.ort.GraphOptimizationLevel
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
            self.session = self.ort.InferenceSession(file.read(), options, ["CPUExecutionProvider"])
        self.session.disable_fallback()

    def run(self, names: list[str], inputs: str, outputs: str, optional: list[str]) -> list[str]:
        """Write the outputs, less those of the `optional` ones that numpy has no type for, and return their names."""
        with open(inputs, "rb") as file:
            given = {name: self.np.load(file, allow_pickle=False) for name in names}
        feeds = {
            info.name: given[info.name].astype(NUMPY_TYPES.get(info.type, given[info.name].dtype), copy=False)
            for info in self.session.get_inputs()
            if info.name in given
        }
        spare = set(optional)
        wanted = [
            info.name for info in self.session.get_outputs() if info.type in NUMPY_TYPES or info.name not in spare
        ]
        results = self.session.run(wanted, feeds)
        with open(outputs, "wb") as file:
            for result in results:
                self.np.save(file, self.array(result), allow_pickle=False)
        return wanted

    def array(self, result: Any) -> Any:
        """A sequence or a map, such as ZipMap makes, is compared by its values in order."""
        if isinstance(result, dict):
            result = [result[key] for key in sorted(result)]
        elif isinstance(result, list) and result:
            parts = [self.array(item) for item in result]
            result = parts if len({part.shape for part in parts}) == 1 else self.np.concatenate(parts, axis=None)
        array = self.np.asarray(() if result is None else result)
        return array.astype(str) if array.dtype == object else array


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)  # what libraries print must not pass for a reply
    server = None
    for line in sys.stdin:
        request = json.loads(line)
        action = request.pop("action")
        reply: dict[str, Any]
        try:
            if server is None:
                sys.path[:] = request["path"]
                server = Server()
                threading.Thread(target=watch, args=(os.getppid(), request["memory"]), daemon=True).start()
                confine(request["memory"])
                reply = {"result": server.ort.__version__}
            else:
                reply = {"result": getattr(server, action)(**request)}
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            reply = {"error": f"{type(error).__name__}: {error}"[:100_000], "system": isinstance(error, OSError)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
