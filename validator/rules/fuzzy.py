"""Rules of step 4, which asks what is in the graph and whether quantization ran."""

from validator.report import Rule, Severity

QUANTIZATION_DID_NOT_RUN = Rule(
    "quantization_did_not_run",
    Severity.ERROR,
    "The model holds no quantization.",
    "Quantizers return normally when their options select nothing, and a script can copy the wrong file. The result "
    "is a float model under a quantized model's name. A conversion to float16 or bfloat16 counts as quantization, "
    "unless the source was of that type already; a fused float operator does not.",
    "Check the spelling of `op_types_to_quantize` and `nodes_to_quantize`, and that the quantizer's output is the file "
    "that was committed.",
)
QUANTIZATION_PARTIAL = Rule(
    "quantization_partial",
    Severity.NOTE,
    "Like layers were treated differently.",
    "Some layers are quantized while others of the same operator stay float. That is often intended, as for a first "
    "or last layer, but it also happens when a quantizer skips layers that it does not understand.",
    "If it is not intended, look at `nodes_to_exclude` and `nodes_to_quantize`, and at the quantizer's log.",
)
