"""onnx's protobuf classes (`pb`) and its C++ module (`cpp`). Every use of onnx's private names is in this module.

`import onnx` can take a second, most of it for modules that a check never uses. A program that owns its process may
call `skip_onnx_package` to have just these two modules loaded from their files. The library never does.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

_skip_package = False


def skip_onnx_package() -> None:
    """From now on load onnx's two modules without running the package's `__init__`. This call imports nothing.

    It leaves them in `sys.modules` without their parent. A later `import onnx` finds them there.
    """
    global _skip_package
    _skip_package = True


def _load(name: str) -> ModuleType:
    if not _skip_package or "onnx" in sys.modules or name in sys.modules:
        return import_module(name)
    package = find_spec("onnx")
    spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
    if spec is None or spec.loader is None:  # a release of onnx that lays its files out otherwise
        return import_module(name)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[name] = module  # the C++ module aborts the process if it is initialized twice
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:

    def __getattr__(name: str) -> ModuleType:
        """Load `pb` when it is first imported, which is after the command has called `skip_onnx_package`."""
        if name != "pb":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _load("onnx.onnx_ml_pb2")


@cache
def cpp() -> Any:
    """Return the module behind `onnx.checker`, `onnx.defs` and `onnx.shape_inference`. It takes serialized protos."""
    return _load("onnx.onnx_cpp2py_export")


def infer_node_outputs(
    schema: Any, node: bytes, input_types: Mapping[str, bytes], input_values: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Do what `onnx.shape_inference.infer_node_outputs` does, on serialized protos."""
    output_types: dict[str, bytes] = schema._infer_node_outputs(node, input_types, input_values, {})
    return output_types


def attribute_defaults(schema: Any) -> dict[str, bytes]:
    """Return the default of each attribute of an operator, as a serialized AttributeProto that may be empty."""
    return {name: attribute._default_value for name, attribute in schema.attributes.items()}


def text(value: str | bytes) -> str:
    """Return a string field as text. protobuf hands out one that is not UTF-8 as bytes."""
    if isinstance(value, str):
        return value
    return value.decode(errors="backslashreplace")


__all__ = ["attribute_defaults", "cpp", "infer_node_outputs", "pb", "skip_onnx_package", "text"]
