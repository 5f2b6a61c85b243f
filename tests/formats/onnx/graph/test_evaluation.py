"""The float view and its kernels give what onnxruntime gives."""

import re

import numpy as np
import pytest

from tests.support import graph_mutations, models
from tests.support.graph_pairs import IMAGE, TOKENS, graph, weights
from validator.formats.onnx.equivalence.evaluation import samples
from validator.formats.onnx.equivalence.evaluation.attributes import FOLLOWED
from validator.formats.onnx.equivalence.evaluation.cost import Budget
from validator.formats.onnx.equivalence.evaluation.kernels import KERNELS
from validator.formats.onnx.equivalence.evaluation.simulation import Simulation
from validator.formats.onnx.equivalence.view.builder import Views

ARRAYS = {
    "kernel": weights(6, 4, 3, 3),
    "grouped": weights(4, 2, 3, 2),
    "depthwise": weights(8, 1, 3, 3),
    "six": weights(6),
    "four": weights(4, seed=1),
    "positive": weights(4, mean=3),
    "matrix": weights(8, 8),
    "gain": weights(8, mean=1),
    "shift": weights(8, seed=2),
    "qkv": weights(8, 24),
    "qkv_bias": weights(24),
    "cos": weights(9, 2),
    "sin": weights(9, 2, seed=3),
    "table": weights(70, 8),
    "places": weights(9, 8, seed=1),
    "half": np.float32(0.5),
    "two": np.float32(2),
    "zero": np.array(0),
    "three": np.array(3),
    "minus_seven": np.array(-7),
    "one": np.array([1]),
    "last": np.array([-1]),
    "before_all": np.array([-100]),
    "back": np.array([-2]),
    "parts": np.array([3, 5]),
    "ids": np.array([[-1, 0], [2, 2]]),
    "flat": np.array([0, -1]),
    "repeats": np.array([1, 2, 1]),
    "widths": np.array([0, 0, 1, -1, 0, 1, 2, 2]),
    "margins": np.array([0, 0, 1, 2, 0, 0, 2, 1]),
    "up": np.float32([1, 1, 2, 1.5]),
    "down": np.float32([1, 1, 0.5, 0.7]),
    "sizes": np.array([2, 4, 9, 4]),
    "lengths": np.int32([7, 4]),
    "rows": np.int32([[1, 1, 1, 1, 0, 0, 0], [1] * 7]),
    "past": weights(2, 2, 2, 3, 4),
    "score_bias": weights(1, 2, 7, 7),
    **{f"in{gates}": weights(2, 3 * gates, 8) for gates in (1, 3, 4)},
    **{f"back{gates}": weights(2, 3 * gates, 3, seed=1) for gates in (1, 3, 4)},
    **{f"bias{gates}": weights(2, 6 * gates) for gates in (1, 3, 4)},
    "steps": np.int32([2, 1, 2, 1, 1, 2, 2]),
    "state": weights(2, 7, 3),
    "peepholes": weights(2, 9),
    "grid": weights(2, 2, 3, 2, spread=1),
    "picks": np.array([[[1], [0]], [[1], [1]]]),
    "updates": weights(2, 2, 1),
    "slabs": weights(2, 2, 7, 8),
    "off_on": np.float32([0, 1]),
    "kept": np.array([False, True]),
    "turns": weights(2, 7, 1),
    "spatial": np.array([9, 4]),
}
UNARY = "Abs Ceil Cos Erf Exp Floor HardSwish Neg Reciprocal Relu Round Sigmoid Sign Sin Softplus Tanh Gelu Mish"
ON_TOKENS = [
    *(f"y = {op}(x)" for op in UNARY.split()),
    *(f"y = {op}(x, gain)" for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "PRelu")),
    *(
        f"c = {op}(x, shift) y = Where(c, x, half)"
        for op in ("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal")
    ),
    *(
        f"a = Less(x, gain) b = Less(shift, x) c = {op}(a, b) d = Not(c) y = Cast<to=1>(d)"
        for op in ("And", "Or", "Xor")
    ),
    *(f"y = Reduce{kind}<keepdims=0>(x, one)" for kind in ("L2", "Max", "Mean", "Min", "Prod", "Sum", "L1")),
    *(f"y = {op}<axis=1>(x)" for op in ("Softmax", "LogSoftmax", "Flatten")),
    *(f"a = Mul(x, x) y = {op}(a)" for op in ("Sqrt", "Log")),
    "a = Abs(x) b = Pow(a, half) c = Pow(x, two) y = Add(b, c)",
    "a = Log(x) b = IsNaN(a) y = CastLike(b, x)",
    'y = Gelu<approximate="tanh">(x)',
    "y = HardSigmoid<alpha=0.3>(x)",
    "y = LeakyRelu(x)",
    "y = Clip(x, half, two)",
    "y = Clip(x, , half)",
    "y = ReduceMean(x)",
    "y = LayerNormalization<epsilon=0.5>(x, gain, shift)",
    "y = SimplifiedLayerNormalization<epsilon=0.5>(x, gain)",
    "y = Reshape(x, flat)",
    "a = Unsqueeze(x, one) y = Squeeze(a, one)",
    "y = Slice(x, last, before_all, one, back)",
    "a, y = Split<axis=-1>(x, parts)",
    "a, b, y = Split<axis=1, num_outputs=3>(x)",
    "y = Gather<axis=1>(x, ids)",
    "y = Concat<axis=-1>(x, x)",
    "y = Tile(x, repeats)",
    "y = Transpose(x)",
    "y = Trilu<upper=0>(x, three)",
    "y = CumSum(x, zero)",
    'y = Einsum<equation="btk,kn->bnt">(x, matrix)',
    "s = Shape(x) y = Expand(gain, s)",
    "s = Shape<start=1>(x) y = ConstantOfShape<value=float[1] {3}>(s)",
    "n = Size(x) r = Range(minus_seven, n, three) q = Div(r, three) m = Mod(r, three) t = Add(q, m) y = Cast<to=1>(t)",
    "a = Relu(x) n = NonZero(a) y = Cast<to=1>(n)",
    "y = MatMul(x, matrix)",
    "a = ReduceSum<keepdims=0>(x, one) y = Gemm<transB=1, alpha=0.5, beta=2.0>(a, matrix, shift)",
    "a = ReduceSum<keepdims=0>(x, one) y = Gemm<transA=1>(a, a)",
    "y = com.microsoft.FusedMatMul<transB=1, alpha=0.25>(x, x)",
    "y = com.microsoft.BiasGelu(x, shift)",
    "y = com.microsoft.FastGelu(x, shift)",
    "y = com.microsoft.QuickGelu<alpha=1.5>(x)",
    "r = Relu(x) y = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, r, gain, shift, gain)",
    "r = Relu(x) a, b, c, y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, r, gain)",
    "r = Relu(x) y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, r, gain)",
    "y = com.microsoft.Attention<num_heads=2>(x, qkv, qkv_bias, lengths)",
    "y = com.microsoft.Attention<num_heads=4, unidirectional=1, scale=0.3>(x, qkv, qkv_bias, rows)",
    "y = com.microsoft.Attention<num_heads=2>(x, qkv, qkv_bias, , , score_bias)",
    "y, p = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, qkv, qkv_bias, , past)",
    "a, y = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, qkv, qkv_bias, , past)",
    "k = Relu(x) y = com.microsoft.MultiHeadAttention<num_heads=2>(x, k, k, qkv_bias, rows)",
    "y = com.microsoft.RotaryEmbedding(x, one, cos, sin)",
    "y = com.microsoft.RotaryEmbedding<interleaved=1>(x, one, cos, sin)",
    "y, m = com.microsoft.EmbedLayerNormalization(rows, rows, table, places, table, gain, shift, rows)",
]
BOTH_WAYS = 'hidden_size=3, direction="bidirectional"'
ON_TOKENS += [
    f"y = LSTM<{BOTH_WAYS}, clip=0.7>(x, in4, back4, bias4, steps, state, state, peepholes)",
    f"a, b, y = LSTM<{BOTH_WAYS}, input_forget=1>(x, in4, back4)",
    f'a, y = LSTM<{BOTH_WAYS}, activations=["Sigmoid", "Relu", "Tanh", "Tanh", "Tanh", "Relu"]>(x, in4, back4)',
    f"y = GRU<{BOTH_WAYS}, linear_before_reset=1, clip=0.7>(x, in3, back3, bias3, steps, state)",
    f'a, y = GRU<{BOTH_WAYS}, activations=["Sigmoid", "Relu", "Tanh", "Tanh"]>(x, in3, back3, bias3)',
    f'y = RNN<{BOTH_WAYS}, activations=["Relu", "Tanh"], clip=0.7>(x, in1, back1, bias1)',
    *(
        f"r = Round(x) a = {op}<axis=1, keepdims=0, select_last_index=1>(r) y = Cast<to=1>(a)"
        for op in ("ArgMax", "ArgMin")
    ),
    *(f"y = {op}<alpha=0.3>(x)" for op in ("Celu", "Elu", "LeakyRelu", "ThresholdedRelu")),
    "y = Selu<alpha=0.3, gamma=2.0>(x)",
    "y = HardSigmoid<beta=0.3>(x)",
    "y = Hardmax<axis=1>(x)",
    "y = Compress<axis=0>(x, kept)",
    "y = GatherElements<axis=1>(x, picks)",
    "y = GatherND<batch_dims=1>(x, picks)",
    'y = ScatterElements<axis=1, reduction="add">(x, picks, updates)',
    'y = ScatterND<reduction="add">(x, picks, slabs)',
    "y = OneHot<axis=0>(ids, three, off_on)",
    "y = CumSum<exclusive=1, reverse=1>(x, zero)",
    "y = LpNormalization<axis=1, p=2>(x)",
    "y = LpNormalization<p=1>(x)",
    "y, a = TopK<axis=1, largest=0>(x, one)",
    "y = Mod<fmod=1>(x, two)",
    "y = Reshape<allowzero=1>(x, last)",
    "y = Transpose<perm=[1, 0, 2]>(x)",
    "y = LayerNormalization<axis=1>(x, gain)",
    "y = ReduceSum<noop_with_empty_axes=1>(x)",
    "a = Abs(x) y = ReduceLogSum<keepdims=0>(a, one)",
    *(f"y = {op}<keepdims=0>(x, one)" for op in ("ReduceLogSumExp", "ReduceSumSquare")),
    "y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1, scale=0.1>(x, x, x)",
    "y = com.microsoft.MultiHeadAttention<num_heads=2, mask_filter_value=-2.0>(x, x, x, , rows)",
    "y = com.microsoft.RotaryEmbedding<num_heads=1, rotary_embedding_dim=4>(x, one, cos, sin)",
]
IN_OPSET_23 = [
    "y = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1, scale=0.3>(x, x, x)",
    "y = Attention<q_num_heads=2, kv_num_heads=2, softcap=0.5>(x, x, x)",
    "y = RotaryEmbedding<num_heads=2, interleaved=1, rotary_embedding_dim=2>(x, turns, turns)",
    "y = RMSNormalization<axis=1, epsilon=0.5>(x, gain)",
]
ON_IMAGES = [
    'y = GridSample<mode="nearest", align_corners=1, padding_mode="border">(x, grid)',
    "y = GroupNormalization<num_groups=2, epsilon=0.5>(x, positive, four)",
    "y = InstanceNormalization<epsilon=0.5>(x, positive, four)",
    "y = LRN<size=3, alpha=0.5, beta=0.6, bias=2.0>(x)",
    'y = DepthToSpace<blocksize=2, mode="CRD">(x)',
    "y = SpaceToDepth<blocksize=2>(x)",
    'y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER">(x)',
    "y = AveragePool<kernel_shape=[2, 2], dilations=[2, 2]>(x)",
    'y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER">(x)',
    "y = ConvTranspose<strides=[2, 2], dilations=[1, 2], output_shape=[12, 12]>(x, grouped)",
    "y = Resize<axes=[3, 2]>(x, , , spatial)",
    "y = Conv<pads=[1, 0, 2, 1], strides=[2, 1]>(x, kernel, six)",
    "y = Conv<group=2, dilations=[2, 1]>(x, grouped)",
    'y = Conv<group=4, auto_pad="SAME_LOWER", strides=[2, 2]>(x, depthwise)',
    'y = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, kernel)',
    'y = com.microsoft.FusedConv<activation="LeakyRelu", activation_params=[0.2]>(x, kernel, six)',
    'y = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 1.0], pads=[1, 1, 1, 1]>(x, kernel)',
    "y = ConvTranspose<strides=[2, 2], pads=[1, 0, 1, 1], output_padding=[1, 0], group=2>(x, grouped, four)",
    'y = ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER">(x, grouped)',
    "y = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1>(x)",
    "y = MaxPool<kernel_shape=[2, 2], dilations=[2, 2]>(x)",
    "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)",
    "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], count_include_pad=1, ceil_mode=1>(x)",
    "y = GlobalAveragePool(x)",
    "y = GlobalMaxPool(x)",
    "y = BatchNormalization<epsilon=0.1>(x, four, four, four, positive)",
    "y = InstanceNormalization(x, positive, four)",
    "y = DepthToSpace<blocksize=2>(x)",
    "y = Pad(x, widths, half)",
    'y = Pad<mode="reflect">(x, margins)',
    "y = Resize(x, , up)",
    'y = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, , , sizes)',
    'y = Resize<mode="linear">(x, , down)',
    'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , sizes)',
    'y = Resize<mode="cubic", coordinate_transformation_mode="pytorch_half_pixel">(x, , up)',
    'y = Resize<mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5>(x, , up)',
]
IN_OLD_OPSETS = [
    (11, "a = Unsqueeze<axes=[0, 2]>(x) y = Squeeze<axes=[2]>(a)"),
    (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)"),
    (11, "y = Softmax<axis=1>(x)"),
    (11, "y = ReduceMean<axes=[1, 2]>(x)"),
    (11, "a, y = Split<axis=1, split=[1, 3]>(x)"),
    (10, "y = Pad<pads=[0, 0, 1, 1, 0, 0, 1, 1], value=2.0>(x)"),
    (10, "y = Clip<min=0.5>(x)"),
    (9, "y = Slice<starts=[1], ends=[4], axes=[2]>(x)"),
    (9, 'y = Upsample<mode="linear">(x, up)'),
]
CASES = [
    *((TOKENS, 21, body) for body in ON_TOKENS),
    *((TOKENS, 23, body) for body in IN_OPSET_23),
    *((IMAGE, 21, body) for body in ON_IMAGES),
    *((IMAGE, opset, body) for opset, body in IN_OLD_OPSETS),
]


@pytest.mark.parametrize(("inputs", "opset", "body"), CASES)
def test_a_view_evaluates_to_what_onnxruntime_gives(tmp_path, inputs, opset, body):
    proto = graph(body, inputs, opset=opset, **ARRAYS)
    model = models.opened(models.save(proto, tmp_path / "model.onnx"))
    views = Views(model, model, rejected=())
    given = samples.Inputs(samples.SHORT, samples.declared_inputs(views), {})
    feeds = {value.name: given.value_of(term) for value, term in views.source.inputs.items()}

    with np.errstate(all="ignore"):
        found = Simulation(given, (), Budget()).value_of(views.source.outputs["y"])

    (expected,) = graph_mutations.outputs(proto.SerializeToString(), feeds)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


def test_every_kernel_of_a_real_operator_has_a_case():
    bodies = " ".join(body for _, _, body in CASES)
    written = {word.rpartition(".")[2] for word in bodies.replace("<", " ").replace("(", " ").split()}
    own = {"a dynamic scale", "MatrixTranspose"}
    assert {op for _, op in KERNELS} - written == own


def test_every_attribute_that_is_followed_has_a_case():
    stated = set()
    for _, _, body in CASES:
        for op, attributes in re.findall(r"(\w+)<([^>]*)>", body):
            stated |= {(re.sub("^Reduce.*", "Reduce", op), name) for name in re.findall(r"(\w+)=", attributes)}
    followed = {(re.sub("^Reduce.*", "Reduce", op), name) for op, names in FOLLOWED.items() for name in names}
    assert followed - stated == set()
