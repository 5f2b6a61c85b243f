"""The four steps under the module name that users of AMD Quark's validator for torch checkpoints import."""

from validator.api.compat_torch import (
    check_auxiliary_files_copied,
    check_config_json_equal_except_quantization,
    check_non_quantized_tensors_md5_unchanged,
    get_fuzzy_tensor_names,
)

__all__ = [
    "check_auxiliary_files_copied",
    "check_config_json_equal_except_quantization",
    "check_non_quantized_tensors_md5_unchanged",
    "get_fuzzy_tensor_names",
]


def run_selftest() -> int:
    """Run `quantvet torch self-test`, and return its exit code."""
    from validator.cli.torch_selftest import run

    return run()
