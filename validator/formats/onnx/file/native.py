"""onnx's protobuf classes and its C++ module, without the second that `import onnx` can take.

Both are loaded by path. That leans on two file names inside onnx, so a plain import is the fallback.
"""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any


class _Loaded:
    """Hands a later `import onnx` the module that we loaded: the C++ one aborts if it is initialized twice."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self  # importlib.abc, which declares the interface, takes 10 ms to import
        return ModuleSpec(fullname, loader, origin=self.module.__file__) if fullname == self.module.__name__ else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.module

    def exec_module(self, module: ModuleType) -> None:
        """It has run already."""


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
    sys.modules.pop(name, None)
    sys.meta_path.insert(0, _Loaded(module))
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
