"""Answers requests with a backend. Requests and replies are JSON; arrays travel in files, one `.npy` after another."""

from __future__ import annotations

import json
import runpy
from collections.abc import Callable
from typing import Any

import numpy as np

MAX_ERROR_CHARACTERS = 100_000


def start(backend_script: str) -> Callable[[bytes], bytes]:
    backend = runpy.run_path(backend_script)["Backend"]()

    def answer(message: bytes) -> bytes:
        try:
            reply = {"result": _call(backend, **json.loads(message))}
        except BaseException as error:  # a panic in Rust is not even an Exception
            text = f"{type(error).__name__}: {error}"
            reply = {"error": text[:MAX_ERROR_CHARACTERS], "system": getattr(error, "errno", None) is not None}
        return json.dumps(reply).encode()

    return answer


def _call(backend: Any, action: str, **arguments: Any) -> Any:
    if action == "run":
        return _run(backend, **arguments)
    return getattr(backend, action)(**arguments)


def _run(backend: Any, names: list[str], inputs: str, outputs: str) -> list[str]:
    """Run the loaded model on the arrays in one file, write its outputs to another, and return their names."""
    with open(inputs, "rb") as file:
        sample = {name: np.load(file, allow_pickle=False) for name in names}
    results = backend.run(sample)
    with open(outputs, "wb") as file:
        for array in results.values():
            np.save(file, array, allow_pickle=False)
    return list(results)
