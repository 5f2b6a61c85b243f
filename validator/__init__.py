"""quantvet: is this file a faithful quantization of that one?

Each name is imported when it is first used, so that the command starts quickly. Everything not listed here is private.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from validator.version import __version__ as __version__

if TYPE_CHECKING:
    from validator.api.compat import (
        check_auxiliary_files_copied,
        check_model_metadata_equal_except_quantization,
        check_non_quantized_initializers_md5_unchanged,
        get_fuzzy_node_op_summary,
    )
    from validator.api.run import validate
    from validator.api.verify import VerificationReport, verify_outputs
    from validator.report import Report

__all__ = [
    "Report",
    "VerificationReport",
    "check_auxiliary_files_copied",
    "check_model_metadata_equal_except_quantization",
    "check_non_quantized_initializers_md5_unchanged",
    "get_fuzzy_node_op_summary",
    "validate",
    "verify_outputs",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_module_of(name), name)


def _module_of(name: str) -> ModuleType:
    match name:
        case "Report":
            from validator import report

            return report
        case "validate":
            from validator.api import run

            return run
        case "VerificationReport" | "verify_outputs":
            from validator.api import verify

            return verify
        case _:
            from validator.api import compat

            return compat


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
