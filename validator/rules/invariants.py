"""Rules for quantization parameters that load and run, or pass onnx's checker, and are wrong all the same."""

from validator.report import Rule, Severity

SCALE_NOT_FINITE = Rule(
    "scale_not_finite",
    Severity.ERROR,
    "A scale is NaN or infinite.",
    "Everything that it multiplies becomes NaN or infinite, or collapses to one code. Calibration met a NaN or an "
    "overflow, or a conversion to float16 overflowed.",
    "Look for NaN or infinity in the calibration data and in the source's activations. Put a node that makes them on "
    "purpose, such as a mask, in `nodes_to_exclude`.",
)
SCALE_ZERO = Rule(
    "scale_zero",
    Severity.ERROR,
    "A scale is zero where that destroys data.",
    "An activation is divided by it, and a weight's codes all decode to zero. Zero is fine for a block or channel "
    "that holds only zeros. It is a warning among float16 scales that fade through the subnormal range, since those "
    "weights were too small to matter.",
    'Calibrate on data that reaches the tensor, or set `extra_options={"MinimumRealRange": 1e-4}`.',
)
SCALE_DENORMAL = Rule(
    "scale_denormal",
    Severity.ERROR,
    "A scale is a denormal number, below 1.2e-38.",
    "Its reciprocal can overflow, and hardware that flushes denormals reads it as zero. It is a warning if the source "
    "holds values that small. Subnormal float16 scales are common and sound, since kernels widen them first.",
    'Calibrate on data that reaches the tensor, or set `extra_options={"MinimumRealRange": 1e-4}`.',
)
SCALE_NEGATIVE = Rule(
    "scale_negative",
    Severity.WARNING,
    "An activation's scale is negative.",
    "It mirrors the range and reverses the order of the codes, which MaxPool and Relu on codes rely on. It is an "
    "error if no positive value is left in the range. Negative scales of weights are normal.",
    "Compute the scale as (max - min) / (qmax - qmin), and check any `TensorQuantOverrides` entry for the tensor.",
)
QDQ_MISMATCH = Rule(
    "qdq_mismatch",
    Severity.ERROR,
    "Codes are read with another scale, zero point or axis than they were written with.",
    "The values come back stretched or shifted, and optimizers that merge the pair give yet another result. It is a "
    "warning if the ratio is a constant factor that the source applies and the model no longer does.",
    "Let both nodes read the same initializers. Change ranges with `TensorQuantOverrides`, not by editing one node.",
)
SCALE_INVALID = Rule(
    "scale_invalid",
    Severity.ERROR,
    "A scale does not have the type or the shape that its operator demands.",
    "It is one float for the tensor, one for each channel of the axis, or one for each block. Runtimes refuse "
    "anything else, often only at the first inference.",
    "Quantize again with the `per_channel` or `block_size` that you want; do not reshape a weight afterwards.",
)
ZERO_POINT_INVALID = Rule(
    "zero_point_invalid",
    Severity.ERROR,
    "A zero point does not have the type, the shape or the value that its operator demands.",
    "It has the type of the codes and the shape of the scale, and is zero for float8. MatMulNBits packs its integer "
    "zero points as it does its weights, two to a byte at 4 bits. Runtimes refuse anything else.",
    "Quantize symmetrically (`is_symmetric=True`, `WeightSymmetric`), or with a newer release of the quantizer.",
)
AXIS_INVALID = Rule(
    "axis_invalid",
    Severity.ERROR,
    "The quantization axis does not fit the tensor.",
    "The tensor has no such axis, or its size there is not the number of scales. If `axis` is left out it is 1, while "
    "Conv weights are quantized along 0. The model fails at the first inference.",
    "Set `axis` to the dimension that has one scale for each entry, or quantize with `per_channel=False`.",
)
AXIS_MISMATCH = Rule(
    "axis_mismatch",
    Severity.ERROR,
    "A weight's scales do not run along the output channels of the layer that reads it.",
    "Integer kernels apply one scale to each output channel and ignore `axis`, so the model computes one thing fused "
    "and another unfused. A square weight hides this from every shape check. Where no kernel is fused, it is an error "
    "only if the codes show that they were made along the other axis.",
    "Use axis 0 for Conv and for Gemm with `transB`, 1 for ConvTranspose, and the last for MatMul and other Gemms: see "
    "`QDQOpTypePerChannelSupportToAxis`.",
)
BLOCK_SIZE_INVALID = Rule(
    "block_size_invalid",
    Severity.ERROR,
    "A block size is one that the operator does not take.",
    "MatMulNBits, GatherBlockQuantized and MatMulBnb4 need a power of two, 16 or more. onnx's checker passes any "
    "number, and onnxruntime then refuses the model.",
    "Set `block_size` (Quark's `GroupSize`) to 16, 32, 64 or 128, and check that the chosen algorithm honours it.",
)
PACKING_INVALID = Rule(
    "packing_invalid",
    Severity.ERROR,
    "A packed weight does not have the layout that its operator's attributes describe.",
    "MatMulNBits takes UINT8 [N, blocks, block_size * bits / 8]. With another size the kernel refuses the weight or "
    "reads the wrong bytes.",
    "Quantize again, so that `K`, `N`, `bits` and `block_size` are those that the weight was packed with.",
)
BIAS_SCALE_MISMATCH = Rule(
    "bias_scale_mismatch",
    Severity.ERROR,
    "An int32 bias is not on the scale of input times weight.",
    "Runtimes that fuse the layer to QLinearConv or QGemm add the bias's codes to the integer sums and discard its "
    "scale (microsoft/onnxruntime#24711). The two must agree within 1% on every channel, however small they are.",
    "Quantize the bias again after any change to the input's or the weight's scale, or keep it float with "
    '`extra_options={"QuantizeBias": False}`.',
)
BIAS_ZERO_POINT_NONZERO = Rule(
    "bias_zero_point_nonzero",
    Severity.ERROR,
    "An int32 bias has a zero point other than zero.",
    "Runtimes that fuse the layer to QLinearConv or QGemm discard it, and the standard allows none for int32.",
    'Quantize the bias symmetrically, or keep it float with `extra_options={"QuantizeBias": False}`.',
)
BIAS_SATURATED = Rule(
    "bias_saturated",
    Severity.ERROR,
    "A bias has codes at the limit of its type.",
    "Its scale is fixed at input scale times weight scale. Where that is tiny, as for a nearly dead channel or with "
    "16-bit inputs, the bias does not fit and is clipped. It is a warning if only dead channels are hit: those whose "
    "bias is negligible, or negative in front of a Relu.",
    "Use an int32 bias (Quark's `Int32Bias`), and let the quantizer widen the weight's scale: leave "
    "`QDQDisableWeightAdjustForInt32Bias` off, or set `MinimumRealRange`.",
)
VALUE_NOT_FINITE = Rule(
    "value_not_finite",
    Severity.ERROR,
    "A float tensor holds NaN or infinity that the source does not.",
    "It spreads to every output that it touches. float16 ends at 65504, so a plain cast turns larger constants into "
    "infinity. Masks and bounds are infinite on purpose, and pass.",
    "Keep the nodes that read it in float32 with `node_block_list` or `op_block_list`.",
)
ATTENTION_SCORES_ERASED = Rule(
    "attention_scores_erased",
    Severity.ERROR,
    "Scores enter Softmax on a step so coarse that nothing is left of them.",
    "A mask of -10000 stretches the range until all real scores round to one code, and attention becomes a plain "
    "average. From a step of ln 256 = 5.5, one code down has no weight in 8 bits: an error, unless the scores are "
    "known to span many steps. From a step of 2, rounding alone changes a weight by a factor of e: a warning.",
    "Put the mask's nodes and the Softmax in `nodes_to_exclude`, or limit `op_types_to_quantize` to MatMul.",
)
PROBABILITIES_COLLAPSED = Rule(
    "probabilities_collapsed",
    Severity.ERROR,
    "Results of Sigmoid or Softmax are quantized on a scale made for far larger values.",
    "Detectors concatenate scores between 0 and 1 with pixel coordinates. On one scale the scores round to 0, and "
    "nothing is detected. Under 4 steps between 0 and 1 is an error, and under 16 a warning.",
    "Put the Concat and the nodes after it in `nodes_to_exclude`, or give scores and boxes separate outputs.",
)
NORM_IN_FLOAT16 = Rule(
    "norm_in_float16",
    Severity.WARNING,
    "A LayerNorm or RMSNorm is spelt out as separate nodes that compute in float16.",
    "The square of 256 is past float16's largest value, and trained transformers have activations in the thousands. "
    "The norm then gives zeros on a GPU. onnxruntime's CPU provider computes these nodes in float32, which hides it. "
    "With `--run` the values are measured instead.",
    "Fuse the norms before converting to float16, or keep their nodes in float32 with the converter's "
    "`op_block_list` (`Pow`, `ReduceMean`, `Add`, `Sqrt`, `Div`) or `node_block_list`.",
)
MASK_RANGE_LOST = Rule(
    "mask_range_lost",
    Severity.WARNING,
    "The range of a quantized attention mask cannot hold the value with which it hides padding.",
    "A mask is all zeros on samples without padding, so calibrating on those leaves it no range. The model is right "
    "only as long as no input is padded. `--run` measures the harm.",
    "Calibrate on padded batches too, or add the mask's nodes to `nodes_to_exclude`.",
)
INVARIANT_UNCHECKED = Rule(
    "invariant_unchecked",
    Severity.NOTE,
    "A quantized operator or parameter could not be checked.",
    "The operator is not one that this check knows, or a scale is computed as the model runs. Nothing is known to be "
    "wrong with it, or right.",
    "Compare the outputs of the two models with `--run`.",
)
