"""onnx's protobuf classes and its C++ module, without the second that `import onnx` can take.

Both are loaded by path. That leans on two file names inside onnx, so a plain import is the fallback.
"""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any


def _load(name: str) -> ModuleType:
    package = None if "onnx" in sys.modules else find_spec("onnx")
    spec = PathFinder.find_spec(name, package.submodule_search_locations) if package else None
    if spec is None or spec.loader is None:
        return import_module(name)
    try:
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError:
        return import_module(name)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _load("onnx.onnx_ml_pb2")


@cache
def cpp() -> Any:
    """The module behind `onnx.checker`, `onnx.defs` and `onnx.shape_inference`. It takes serialized models."""
    return _load("onnx.onnx_cpp2py_export")


def text(value: str | bytes) -> str:
    """protobuf hands out a string field that is not UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


__all__ = ["cpp", "pb", "text"]
