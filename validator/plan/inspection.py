"""Opening models while pairs are chosen, which is done only where names do not settle a question."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from validator import registry
from validator.formats import Format, Purpose
from validator.job import Model
from validator.plan.address import is_remote
from validator.plan.config.text import read_bytes
from validator.plan.hub.fetching import Hub
from validator.system.errors import ReadError, UsageError
from validator.system.garbage import free_closed_models

if TYPE_CHECKING:
    from validator.formats.sketch import Sketch

Answer = TypeVar("Answer")


class Inspector:
    """Answers each question about a model once. For a model that cannot be read, the answer is the ReadError."""

    def __init__(self, workspace: Path, hub: Hub) -> None:
        self._workspace = workspace
        self._hub = hub
        self.quantization = cache(self._quantization)
        self.purpose = cache(self._purpose)
        self.sketch = cache(self._sketch)

    def holds_quantization(self, path: Path) -> bool:
        return self.quantization(path) is True

    def declares_quantization(self, config: Path) -> bool:
        """Tell from its config.json alone whether a checkpoint may be quantized. In doubt it may."""
        try:
            return b"quantization" in read_bytes(config, self._workspace)
        except UsageError:
            return True

    def _quantization(self, path: Path) -> bool | ReadError:
        return self._ask(path, lambda format, model: model.is_quantized)

    def _purpose(self, path: Path) -> Purpose | ReadError:
        return self._ask(path, lambda format, model: format.purpose(model))

    def _sketch(self, path: Path) -> Sketch | ReadError:
        import numpy as np

        with np.errstate(all="ignore"):  # a damaged model decodes to NaN, which then fits nothing
            return self._ask(path, lambda format, model: format.sketch(model))

    def base_model(self, path: Path) -> str | ReadError | None:
        return self._ask(path, lambda format, model: format.base_model(model))

    def _ask(self, path: Path, question: Callable[[Format[Any], Model], Answer]) -> Answer | ReadError:
        if is_remote(path):
            path = self._hub.fetch_model(path)
        free_closed_models()
        try:
            format = registry.format_of(path, self._workspace)
            with closing(format.open(path, self._workspace)) as model:
                return question(format, model)
        except ReadError as error:
            return error.with_traceback(None)
