"""onnxruntime in a child process, and the temporary folder that it shares with this one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from validator.formats.onnx.runtime.staging import Staged
from validator.runners.arrays import Arrays
from validator.runners.child import onnx_backend
from validator.runners.failures import Cause, RunFailure
from validator.runners.worker import MIB, Backend, Limits, Worker
from validator.settings import RunSettings

ONNXRUNTIME = Backend(onnx_backend, ("onnxruntime",), extra="run")
# Below this size, starting a pool of threads for each model costs more than the threads save.
THREADED_BYTES = 256 * MIB


class Runtime:
    """Holds one model at a time. Every method that reaches the child raises RunFailure."""

    def __init__(self, folder: Path, settings: RunSettings) -> None:
        self.folder = folder
        self.library = settings.custom_op_library
        self.version = ""
        self._limits = Limits(settings.timeout_seconds, settings.memory_mib)
        self._worker = Worker(ONNXRUNTIME, folder, self._limits)
        self._file_numbers = count()

    def new_path(self) -> Path:
        return self.folder / str(next(self._file_numbers))

    def load(
        self, model: Staged, *, optimize: bool = False, avoid_saturation: bool = False, save: Path | None = None
    ) -> None:
        """Load a model and start its time limit. `save` receives the optimized graph."""
        if not self._worker.is_running:
            self._start()
        config = {
            "session.model_external_initializers_file_folder_path": str(model.root),
            "session.intra_op.allow_spinning": "0",
            "session.x64quantprecision": str(int(avoid_saturation)),
        }
        if save:
            config["session.optimized_model_external_initializers_file_name"] = f"{save.name}.data"
        self._worker.restart_clock()
        self._worker.ask(
            Cause.LOAD,
            "load",
            model=str(model.path),
            optimize=optimize,
            threads=1 if model.size < THREADED_BYTES else 0,
            config=config,
            save=save and str(save),
            optional=model.watched,
        )

    def run(self, sample: Arrays) -> Arrays:
        return self._worker.run(sample, self.new_path())

    def restart_clock(self) -> None:
        self._worker.restart_clock()

    def stop(self) -> None:
        self._worker.stop()

    @contextmanager
    def other_worker(self, backend: Backend) -> Iterator[Worker]:
        """Start another backend, with the same folder and limits."""
        worker = Worker(backend, self.folder, self._limits)
        try:
            worker.start()
            yield worker
        finally:
            worker.stop()

    def _start(self) -> None:
        self._worker.start()
        self.version = self._worker.ask(Cause.UNAVAILABLE, "version")
        if self.library is None:
            return
        try:
            self._worker.ask(Cause.UNAVAILABLE, "use_library", library=os.path.abspath(self.library))
        except RunFailure as error:
            self.stop()
            message = "the custom operator library does not load"
            if re.search("libc10|libtorch", str(error)):
                message += " (it links against PyTorch: put torch/lib on LD_LIBRARY_PATH)"
            raise RunFailure(Cause.UNAVAILABLE, f"{message}: {error}") from None


@contextmanager
def open_runtime(settings: RunSettings) -> Iterator[Runtime]:
    """The child process and its files end with the block."""
    with TemporaryDirectory(prefix="quantvet-", ignore_cleanup_errors=True) as folder:
        runtime = Runtime(Path(os.path.realpath(folder)), settings)
        try:
            yield runtime
        finally:
            runtime.stop()
