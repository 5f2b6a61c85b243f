"""The four steps under the module name that users of AMD Quark's result validator import."""

from validator.api.compat import (
    check_auxiliary_files_copied,
    check_model_metadata_equal_except_quantization,
    check_non_quantized_initializers_md5_unchanged,
    get_fuzzy_node_op_summary,
)

__all__ = [
    "check_auxiliary_files_copied",
    "check_model_metadata_equal_except_quantization",
    "check_non_quantized_initializers_md5_unchanged",
    "get_fuzzy_node_op_summary",
]
