"""Which of a checkpoint's tensors each constant of an export is held to."""

import numpy as np
import pytest
from onnx import helper

from tests.bridges.exports import export, outcome, weights_step
from tests.support.chains import normal

A, B = normal(16, 16), normal(16, 16, seed=1)
G, H = 1 + normal(16, seed=2), 1 + normal(16, seed=3)
LAYERS = {"a.fc.weight": A, "b.fc.weight": B}


@pytest.mark.parametrize(
    ("node", "constant", "is_named"),
    [
        ("/a/fc/MatMul", "w", True),
        ("/a/fc_1/MatMul", "w", True),
        ("/a/a.fc/MatMul", "w", True),
        ("/a/fc/MatMul", "b.fc.weight", True),
        ("/MatMul", "a.fc.weight_Q4", True),
        ("/MatMul", "a.fc.MatMul.weight", True),
        ("/MatMul", "one.two.three.a.fc.weight", True),
        ("/MatMul", "one.two.three.four.a.fc.weight", False),
        ("/MatMul", "w", False),
    ],
)
def test_a_name_outranks_the_values(tmp_path, node, constant, is_named):
    model = export(f'[{node}] y = MatMul(x, "{constant}")', {constant: B.T})
    assert outcome(weights_step(tmp_path, model, LAYERS)) == (
        "tensor_changed a.fc.weight" if is_named else "unverified"
    )


def test_the_dynamo_exporter_names_the_module_in_metadata(tmp_path):
    model = export("y = MatMul(x, w)", {"w": B.T})
    scopes = {"namespace": "'b.fc' 'linear'", "pkg.torch.onnx.name_scopes": "['', 'a', 'a.fc', 'linear']"}
    helper.set_metadata_props(model.graph.node[0], scopes)
    assert outcome(weights_step(tmp_path, model, LAYERS)) == "tensor_changed a.fc.weight"


def test_a_constants_name_picks_among_the_tensors_that_its_module_fits(tmp_path):
    model = export('[/fc/MatMul] y = MatMul(x, "a.fc.weight")', {"a.fc.weight": B.T})
    assert outcome(weights_step(tmp_path, model, LAYERS)) == "tensor_changed a.fc.weight"


@pytest.mark.parametrize("op", ["Mul", "LayerNormalization"])
def test_two_norms_that_read_each_others_weight(tmp_path, op):
    tensors = {"a.weight": G, "b.weight": H}
    model = export(f'[/a/{op}] h = {op}(x, "b.weight") t = Tanh(h) [/b/{op}] y = {op}(t, "a.weight")', tensors)
    assert outcome(weights_step(tmp_path, model, tensors)) == "tensor_changed a.weight, tensor_changed b.weight"


@pytest.mark.parametrize(
    ("body", "other"),
    [
        ('[/a/PRelu] h = PRelu(x, "a.weight") [/a/Mul] y = Mul(h, "a.scale")', "a.scale"),
        ('[/a/Mul] h = Mul(x, "a.weight") [/a/PRelu] y = PRelu(h, c)', "slope"),
        ('[/a/Mul] h = Mul(x, "a.weight") [/a/Sub] y = Sub(c, h)', "offset"),
        ('[/a/Norm] h = InstanceNormalization(x, ones, zeros) [/a/Mul] y = Mul(h, "a.weight")', None),
    ],
)
def test_a_module_may_have_other_constants_than_its_weight(tmp_path, body, other):
    model = export(body, {"a.weight": G, "a.scale": H, "c": H, "ones": np.ones(16), "zeros": np.zeros(16)})
    assert outcome(weights_step(tmp_path, model, {"a.weight": G} | ({other: H} if other else {}))) == "verified"


def test_a_norms_second_constant_is_its_bias(tmp_path):
    model = export("[/a/Norm] y = LayerNormalization(x, g, b)", {"g": G, "b": H})
    assert outcome(weights_step(tmp_path, model, {"a.weight": G, "a.bias": -H})) == "tensor_changed a.bias"


def test_a_named_bias_says_which_matrix_stands_before_it(tmp_path):
    model = export('h = MatMul(x, w) y = Add(h, "a.fc.bias")', {"w": B.T, "a.fc.bias": G})
    assert outcome(weights_step(tmp_path, model, LAYERS | {"a.fc.bias": G})) == "tensor_changed a.fc.weight"


def test_a_bias_that_stands_for_its_equals_says_nothing(tmp_path):
    body = 'h = Gemm(x, v, "a.fc.bias") y = Gemm(h, w, "a.fc.bias")'
    model = export(body, {"v": A.T, "w": B.T, "a.fc.bias": G})
    assert outcome(weights_step(tmp_path, model, LAYERS | {"a.fc.bias": G, "b.fc.bias": G})) == "verified"


def test_an_anonymous_matrix_says_which_bias_stands_behind_it(tmp_path):
    model = export("h = Gemm(x, v, g) y = Gemm(h, w, k)", {"v": A.T, "w": B.T, "g": H, "k": G})
    report = weights_step(tmp_path, model, LAYERS | {"a.fc.bias": G, "b.fc.bias": H})
    assert outcome(report) == "tensor_changed a.fc.bias, tensor_changed b.fc.bias"


def test_equal_matrices_do_not_say_which_bias_is_whose(tmp_path):
    model = export("h = Gemm(x, v, g) y = Gemm(h, v, k)", {"v": A.T, "g": G, "k": H})
    tensors = {"a.fc.weight": A, "b.fc.weight": A, "a.fc.bias": G, "b.fc.bias": H}
    assert outcome(weights_step(tmp_path, model, tensors)) == "verified"


@pytest.mark.parametrize(("size", "expected"), [(8, "verified"), (7, "unverified")])
def test_a_few_values_may_resemble_a_tensor_by_chance(tmp_path, size, expected):
    model = export("h = MatMul(x, w) y = Mul(h, c)", {"w": A.T, "c": G[:size]})
    assert outcome(weights_step(tmp_path, model, {"fc.weight": A, "scale": G[:size]})) == expected


@pytest.mark.parametrize(("size", "expected"), [((16,), "unverified"), ((16, 16), "tensor_changed scale")])
def test_a_vector_that_only_resembles_a_tensor_may_be_a_sum_of_several(tmp_path, size, expected):
    model = export("y = Add(x, c)", {"c": normal(*size) + normal(*size, seed=1) / 9})
    assert outcome(weights_step(tmp_path, model, {"scale": normal(*size)})) == expected


POSITIONS = normal(18, 16)


@pytest.mark.parametrize(
    ("name", "table", "context", "held", "expected"),
    [
        ("embed_positions.weight", POSITIONS, 18, POSITIONS[:17], "verified"),
        ("embed_positions.weight", POSITIONS, 16, POSITIONS[2:], "verified"),
        ("embed_positions.weight", POSITIONS, 16, POSITIONS[2:9], "verified"),
        ("embed_positions.weight", POSITIONS, 16, np.vstack([POSITIONS[2:], POSITIONS[:1]]), "unverified"),
        ("embed_positions.weight", POSITIONS, 18, POSITIONS[:8, :8], "unverified"),
        ("position_embeddings", POSITIONS[None], None, POSITIONS[1:], "verified"),
        ("position_embeddings", POSITIONS[None], None, POSITIONS[:9], "verified"),
        ("queries", POSITIONS, 18, POSITIONS[:9], "unverified"),
    ],
)
def test_a_fixed_length_keeps_the_positions_that_it_reaches(tmp_path, name, table, context, held, expected):
    model = export("h = Add(x, c) y = MatMul(h, w)", {"w": A.T, "c": held})
    report = weights_step(tmp_path, model, {"fc.weight": A, name: table}, max_position_embeddings=context)
    assert outcome(report) == expected


def test_a_matrix_is_no_cut_of_a_position_table(tmp_path):
    model = export('y = Gemm<transB=1>(x, "position.weight")', {"position.weight": POSITIONS[:9]})
    assert outcome(weights_step(tmp_path, model, {"position.weight": POSITIONS})) == "tensor_changed position.weight"


@pytest.mark.parametrize("is_sound", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "part = Slice(table, zero, four) y = Add(x, part)",
        "part = Slice(table, zero, four) y = Gather(part, x)",
        "view = Reshape(table, shape) y = Add(x, view)",
    ],
)
def test_all_of_a_tensor_is_judged_if_the_graph_takes_a_view_of_it(tmp_path, body, is_sound):
    held = POSITIONS.copy()
    held[-1] += not is_sound
    model = export(body, {"table": held, "zero": [0], "four": [4], "shape": [9, 32]})
    assert outcome(weights_step(tmp_path, model, {"table": POSITIONS})) == (
        "verified" if is_sound else "tensor_changed table"
    )


@pytest.mark.parametrize(("view", "stored"), [("Transpose(w)", A.T), ("Reshape(w, shape)", A.reshape(-1))])
def test_a_table_is_judged_as_its_rows_are_looked_up(tmp_path, view, stored):
    model = export(f"table = {view} y = Gather(table, x)", {"w": stored, "shape": [16, 16]})
    assert outcome(weights_step(tmp_path, model, {"wte.weight": A})) == "verified"


def test_a_quantized_vector_is_decoded_before_the_graph_reshapes_it(tmp_path):
    codes = np.rint(G * 50).astype(np.int8)
    body = 'floats = DequantizeLinear("a.weight", step) view = Reshape(floats, shape) y = Mul(x, view)'
    model = export(body, {"a.weight": codes, "step": 0.02, "shape": [16, 1, 1]})
    assert outcome(weights_step(tmp_path, model, {"a.weight": G})) == "verified"


def test_an_empty_constant_is_no_cut_of_a_position_table(tmp_path):
    model = export('a = Add(x, "wpe.weight") y = MatMul(a, w)', {"wpe.weight": POSITIONS[:0], "w": A.T})
    assert outcome(weights_step(tmp_path, model, {"fc.weight": A, "wpe.weight": POSITIONS})) == "unverified"


def test_an_empty_constant_and_a_float_table_of_the_models_own_are_no_weights(tmp_path):
    body = "a = Gather(sines, x) b = Concat<axis=0>(a, empty) y = MatMul(b, w)"
    model = export(body, {"sines": np.sin(POSITIONS), "empty": np.zeros((0, 16)), "w": A.T})
    assert outcome(weights_step(tmp_path, model, {"fc.weight": A})) == "verified"


@pytest.mark.parametrize("damaged", [None, 0, 1, 2])
def test_each_part_of_a_fused_attention_is_judged(tmp_path, damaged):
    fused = normal(48, 16)
    held = fused.copy()
    if damaged is not None:
        held[16 * damaged + 5, 5] += 0.5
    model = export("y = com.microsoft.Attention<num_heads=2>(x, w)", {"w": held.T})
    report = weights_step(tmp_path, model, {"attn.qkv.weight": fused})
    assert outcome(report) == ("verified" if damaged is None else "tensor_changed attn.qkv.weight")
