"""Rules of the `md5` step."""

from validator.report import Rule, Severity

EXCLUDED_TENSOR_CHANGED = Rule(
    "excluded_tensor_changed",
    Severity.ERROR,
    "A tensor that was to stay unquantized has other values, another type or another shape.",
    "The quant config promises that it is byte-identical. How it is stored (raw data, a typed field, an external "
    "file) makes no difference.",
    "Quantize again with this tensor excluded from every pass, equalization and bias correction included.",
)
EXCLUDED_TENSOR_QUANTIZED = Rule(
    "excluded_tensor_quantized",
    Severity.ERROR,
    "A tensor or node that was to stay float was quantized.",
    "Quantizers match exclusions against the names that nodes have after their own rewriting. onnxruntime renames a "
    "Gemm `N` to `N_MatMul`, and Quark renames a Conv when it folds BatchNorm into it.",
    "Exclude the node under the name that it has in the quantized model too, or pre-process the model first and "
    "take the names from the result.",
)
EXCLUDED_TENSOR_MISSING = Rule(
    "excluded_tensor_missing",
    Severity.ERROR,
    "A tensor that was to stay unquantized is not in the quantized model.",
    "It was found neither under its name nor by following the graph.",
    "Quantize again with this tensor excluded, or take it out of the quant config if its removal is intended.",
)
EXCLUDED_TENSOR_UNREADABLE = Rule(
    "excluded_tensor_unreadable",
    Severity.ERROR,
    "A tensor that was to stay unquantized cannot be read.",
    "Its bytes cannot be compared. The `integrity` step says what is wrong with the file.",
    "Restore the missing or damaged data.",
)
EXCLUDE_RULES_MATCH_NOTHING = Rule(
    "exclude_rules_match_nothing",
    Severity.ERROR,
    "The quant config's rules match nothing in the source.",
    "The step would compare nothing and pass. The quantizer probably matched nothing either, and so excluded nothing.",
    "Take the names from the source: `exclude` holds initializer names, and `nodes_to_exclude` node names.",
)
EXCLUDE_RULE_UNUSED = Rule(
    "exclude_rule_unused",
    Severity.WARNING,
    "One of the quant config's rules matches nothing, though others do.",
    "It is misspelt, or it was written for another model.",
    "Correct the rule or remove it.",
)
EXCLUDED_TENSOR_REWRITTEN = Rule(
    "excluded_tensor_rewritten",
    Severity.NOTE,
    "A tensor that was to stay unquantized stayed float, but an optimizer rewrote it.",
    "Folding BatchNorm into an excluded Conv changes its bytes without quantizing it. The `weights` step checks the "
    "new values.",
    "Nothing, unless the bytes must stay; then quantize without pre-processing.",
)
EXCLUDED_TENSORS_SAMPLED = Rule(
    "excluded_tensors_sampled",
    Severity.NOTE,
    "Only a sample of the excluded tensors was hashed.",
    "There are more of them than `max_samples`. The `weights` step still reads every float tensor.",
    "Raise `max_samples` in the quant config to hash them all.",
)
