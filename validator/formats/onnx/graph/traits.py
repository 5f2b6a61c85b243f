"""What kind of thing each float operator does. Every check takes its lists of operators from here.

The table puts each operator in one row. The traits below it are unions of rows, so an operator that is added to its
row is known to every check. Quantized operators are in `schemes`, whose `float_op` names the row to look in.
"""

from collections.abc import Mapping
from typing import NamedTuple


def _row(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Operators that move values and compute none.
COPIES = _row("Identity Dropout")
CASTS = _row("Cast CastLike")
RESHAPES = _row("Reshape Flatten Squeeze Unsqueeze")
TRANSPOSES = _row("Transpose")
SHUFFLES = _row("DepthToSpace SpaceToDepth")
REPEATS = _row("Expand Tile")
SLICES = _row("Slice Split")
GATHERS = _row("Gather GatherElements GatherND")
SCATTERS = _row("ScatterElements ScatterND")
CONCATS = _row("Concat")
PADS = _row("Pad")
RESIZES = _row("Resize Upsample")
SHAPE_ONLY = _row("Shape Size")

# Operators that compare values and pick among them.
CLAMPS = _row("Relu Clip")
EXTREMES = _row("Min Max")
COMPARISONS = _row("Equal Less LessOrEqual Greater GreaterOrEqual")
CHOICES = _row("Where")
RANKINGS = _row("ArgMax TopK NonMaxSuppression")
MAX_POOLS = _row("MaxPool GlobalMaxPool")
EXTREME_REDUCTIONS = _row("ReduceMax ReduceMin")

# Arithmetic.
SUMS = _row("Add Sub")
SCALINGS = _row("Mul Div")
POWERS = _row("Pow")
VARIADIC_SUMS = _row("Sum")
AVERAGE_POOLS = _row("AveragePool GlobalAveragePool")
SUM_REDUCTIONS = _row("ReduceSum ReduceMean ReduceL2")

# Activations.
PIECEWISE_LINEAR = _row("LeakyRelu PRelu Neg Abs")
SIGMOIDS = _row("Sigmoid HardSigmoid")
CURVES = _row("Exp Log Sqrt Erf Tanh HardSwish Swish Softplus Mish Elu Selu Gelu FastGelu BiasGelu QuickGelu")
SOFTMAXES = _row("Softmax LogSoftmax")

# Layers.
MATRIX_PRODUCTS = _row("MatMul Gemm FusedMatMul FusedGemm")
CONVOLUTIONS = _row("Conv ConvTranspose FusedConv")
RECURRENCES = _row("LSTM GRU RNN")
ATTENTIONS = _row("Attention MultiHeadAttention GroupQueryAttention")
NORMALIZATIONS = _row(
    "BatchNormalization InstanceNormalization GroupNormalization LayerNormalization RMSNormalization "
    "SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization"
)

CONTRIB_EPSILON = 1e-12
"""The default of onnxruntime's own norms."""

CONTROL_FLOW = _row("If Loop Scan")
RANDOM = _row("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")


PASS_THROUGH = COPIES | CASTS
"""The output is the first input, at most in another type."""

REARRANGING = COPIES | RESHAPES | TRANSPOSES
"""The output holds each value of the first input once, in the same type."""

KEEP_VALUES = REARRANGING | CASTS
"""The output holds each value of the first input once, at most in another type."""

PICK_VALUES = REARRANGING | SHUFFLES | REPEATS | SLICES | GATHERS | MAX_POOLS | EXTREME_REDUCTIONS
"""Each value of the output is a value of the first input."""

KEEP_CODES = PICK_VALUES | PADS | RESIZES | CLAMPS
"""Quantizers run these on codes, and give the output the scale and zero point of the first input."""

COMMUTE_WITH_SCALING = (
    REARRANGING | REPEATS | PADS | RESIZES | CLAMPS | PIECEWISE_LINEAR | MAX_POOLS | AVERAGE_POOLS
) | (EXTREME_REDUCTIONS | SUM_REDUCTIONS)
"""A positive factor on the first input comes out as the same factor. For Clip that holds between its bounds."""

KEEP_SHAPE = PASS_THROUGH | CLAMPS | PIECEWISE_LINEAR | SIGMOIDS | CURVES | SOFTMAXES | NORMALIZATIONS
"""The first output has the shape of the first input."""

ARITHMETIC = SUMS | SCALINGS | POWERS
"""Elementwise operators with two inputs."""

BOUNDING = CLAMPS | EXTREMES | COMPARISONS
"""A constant input of these is a bound or a threshold."""

SELECTING = BOUNDING | CHOICES | PADS | SCATTERS | RANKINGS | SHAPE_ONLY
"""These compare a constant or fill with it, and do no arithmetic on it, so it may be infinite."""

PROBABILITIES = SIGMOIDS | {"Softmax"}
"""The output lies between 0 and 1."""

BOUNDED = PROBABILITIES | {"Tanh"}
"""The output lies between -1 and 1."""

NONLINEAR = SIGMOIDS | CURVES | SOFTMAXES | POWERS | NORMALIZATIONS | RECURRENCES
"""A factor on the input changes more than the size of the output."""

WEIGHTED = MATRIX_PRODUCTS | CONVOLUTIONS | RECURRENCES
"""The layers that hold a model's weights, and that no quantizer or optimizer removes."""

UNFUSED: Mapping[str, str] = {
    "Gemm": "MatMul",
    "FusedGemm": "MatMul",
    "FusedMatMul": "MatMul",
    "FusedConv": "Conv",
    "SimplifiedLayerNormalization": "RMSNormalization",
}
"""Operators that optimizers write in place of another, with the plain one."""

WEIGHT_INPUTS: Mapping[str, tuple[int, ...]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Attention", *RECURRENCES), (1,)),
    **dict.fromkeys(("MatMul", "Gemm"), (1, 0)),
    "Gather": (0,),
}
"""The inputs at which an operator that quantizers know can take a weight, the usual one first."""


class GainInputs(NamedTuple):
    gain: int
    shift: int | None = None


GAIN_INPUTS: Mapping[str, GainInputs] = {
    **dict.fromkeys((*SCALINGS, "RMSNormalization", "SimplifiedLayerNormalization"), GainInputs(1)),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), GainInputs(1, 2)),
    **dict.fromkeys(("GroupNormalization", "LayerNormalization"), GainInputs(1, 2)),
    "SkipLayerNormalization": GainInputs(2, 3),
    "SkipSimplifiedLayerNormalization": GainInputs(2),
}
"""Operators that end by scaling each channel, with the inputs that hold the factors and what is added after them."""
