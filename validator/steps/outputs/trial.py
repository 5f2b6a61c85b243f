"""The runs of one language model, with the runners and the source's results that it shares with other variants."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from validator.job import Job, Model
from validator.runners.failures import Blocked, Cause, RunFailure, blaming
from validator.runners.layered import LAYERED, Network, Prediction, Transformers
from validator.runners.llama import LlamaCpp
from validator.runners.logits import Logits, Tokens
from validator.runners.worker import Limits
from validator.steps.outputs.passages import Passage
from validator.steps.outputs.step import report_progress

# A shorter run gives no pace to go by.
SECONDS_BEFORE_ESTIMATE = 2
# For the logits of the copy, and for whatever else the machine is doing.
SPARE_DISK_BYTES = 2 * 2**30


class Trial:
    def __init__(self, job: Job[Model, Model], scratch: Path) -> None:
        self.job = job
        self.scratch = scratch
        """A folder that ends with this job."""
        self.versions: dict[str, str] = {}
        self.caveats: list[str] = []
        self._settings = job.settings.run
        self._limits = Limits(self._settings.timeout_seconds, self._settings.memory_mib)
        self._kept = job.shared.once("outputs folder", lambda: _temporary_folder(job.shared))

    def llama(self) -> LlamaCpp:
        """Raises RunFailure if its programs cannot be had."""
        programs = self._settings.llama_cpp
        key = (LlamaCpp, programs, self._limits)
        llama = self.job.shared.once(key, lambda: LlamaCpp(programs, self._new_folder(is_kept=True), self._limits))
        self.versions["llama.cpp"] = llama.version
        return llama

    def source_in_transformers(self, network: Network, passages: tuple[Tokens, ...]) -> Prediction:
        """Raises Blocked or ModelFailed."""
        with blaming(is_source=True):
            return self.job.shared.once(
                (Transformers, passages), lambda: self._predict(network, passages, "the source", is_kept=True)
            )

    def in_transformers(self, network: Network, passages: Sequence[Tokens], what: str) -> Prediction:
        """Run the quantized model's decoded weights. Raises Blocked or ModelFailed."""
        with blaming(is_source=False):
            try:
                return self._predict(network, passages, what, is_kept=False)
            except RunFailure as failure:
                if failure.cause is Cause.LOAD:  # these are not the files that its own loader reads
                    raise Blocked(f"transformers does not take the decoded weights: {failure}") from None
                raise

    def source_in_llama(self, model: Path, passages: Sequence[Passage]) -> list[Logits]:
        """Raises Blocked or ModelFailed."""
        key: Hashable = (LlamaCpp, self._settings.llama_cpp, tuple(passages))
        with blaming(is_source=True):
            return self.job.shared.once(key, lambda: self.in_llama(model, passages, "the source", is_kept=True))

    def in_llama(self, model: Path, passages: Sequence[Passage], what: str, *, is_kept: bool = False) -> list[Logits]:
        """Raises RunFailure."""
        folder = self._new_folder(is_kept=is_kept)
        progress = self._meter(f"{what} in llama.cpp")
        results = []
        for index, passage in enumerate(passages):
            progress(index / len(passages))
            results.append(self.llama().predict(model, passage.text, passage.tokens, folder / f"logits-{index}"))
        return results

    def require_room(self, size: int) -> None:
        """Raise RunFailure unless a copy of so many bytes leaves the temporary folder room to work."""
        if shutil.disk_usage(self.scratch).free < size + SPARE_DISK_BYTES:
            raise RunFailure(Cause.UNAVAILABLE, f"the temporary folder has no room for {size / 2**30:.1f} GiB")

    def _predict(self, network: Network, passages: Sequence[Tokens], what: str, *, is_kept: bool) -> Prediction:
        LAYERED.require()
        shared = self.job.shared
        runner = shared.once(
            (Transformers, self._limits),
            lambda: shared.enter_context(closing(Transformers(self._new_folder(is_kept=True), self._limits))),
        )
        progress = self._meter(f"{what} in transformers")
        prediction = runner.predict(network, passages, self._new_folder(is_kept=is_kept), progress)
        self.versions["transformers"] = runner.version
        return prediction

    def _new_folder(self, *, is_kept: bool) -> Path:
        return Path(mkdtemp(dir=self._kept if is_kept else self.scratch))

    def _meter(self, what: str) -> Callable[[float], None]:
        """Show a run's progress, and the time that is left at its pace so far."""
        started = time.monotonic()
        first: tuple[float, float] | None = None

        def note(done: float) -> None:
            nonlocal first
            now = time.monotonic()
            first = first or (now, done)  # what came before, such as importing torch, is not repeated
            estimate = ""
            if done > first[1] and now - started > SECONDS_BEFORE_ESTIMATE:
                estimate = f", about {_duration((now - first[0]) * (1 - done) / (done - first[1]))} left"
            report_progress(self.job, done, f": {what}{estimate}")

        report_progress(self.job, 0, f": {what}")
        return note


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def _temporary_folder(stack: ExitStack) -> Path:
    folder = stack.enter_context(TemporaryDirectory(prefix="quantvet-", ignore_cleanup_errors=True))
    return Path(os.path.realpath(folder))


@contextmanager
def open_trial(job: Job[Model, Model]) -> Iterator[Trial]:
    with ExitStack() as stack:
        yield Trial(job, _temporary_folder(stack))
