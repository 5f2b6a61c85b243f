"""A model as it will be used: padded, step by step, on a long text, and in real float16."""

import json
import logging

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support import models
from tests.support.cli import write
from tests.support.running import message, outputs, verdict

WIDTH, LONGEST = 32, 64
DECODER = """
<ir_version: 9, opset_import: ["": 18]>
decoder (int64[batch, sequence] input_ids, int64[batch, total] attention_mask, float[batch, 1, past, 32] past_0)
    => (float[batch, sequence, 32] logits, float[batch, 1, total, 32] present_0)
<int64 none = {{0}}, int64 one = {{1}}, int64[1] middle = {{1}}, int64 window = {{{window}}}, float open = {{0}},
 float fill = {{-100}}>
{{
    cached_shape = Shape<start = 2, end = 3>(past_0)
    new_shape = Shape<start = 1>(input_ids)
    cached = Squeeze(cached_shape)
    new = Squeeze(new_shape)
    length = Add(cached, new)
    queries_at = Range(cached, length, one)
    from_zero = Range(none, new, one)
    keys_at = Range(none, length, one)
    tokens = Gather(table, input_ids)
    places = Gather(positions, {positions})
    x = Add(tokens, places)
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    k4 = Unsqueeze(k, middle)
    present_0 = Concat<axis = 2>(past_0, k4)
    keys = Squeeze(present_0, middle)
    turned = Transpose<perm = [0, 2, 1]>(keys)
    scores = MatMul(q, turned)
    column = Unsqueeze(queries_at, middle)
    distance = Sub(column, keys_at)
    earlier = GreaterOrEqual(distance, none)
    near = Less(distance, window)
    causal = And(earlier, near)
    row = Unsqueeze(attention_mask, middle)
    unpadded = Cast<to = 9>(row)
    visible = And({masks})
    penalty = Where(visible, open, fill)
    masked = Add(scores, penalty)
    shares = Softmax(masked)
    mixed = MatMul(shares, keys)
    logits = MatMul(mixed, head)
}}
"""


def decoder(positions="queries_at", masks="causal, unpadded", window=LONGEST):
    model = onnx.parser.parse_model(DECODER.format(positions=positions, masks=masks, window=window))
    rng = np.random.default_rng(0)
    shapes = {
        "table": (WIDTH, 1),
        "positions": (LONGEST, 1),
        "wq": (WIDTH, 0.03),
        "wk": (WIDTH, 0.1),
        "head": (WIDTH, 1),
    }
    for name, (rows, spread) in shapes.items():
        values = rng.normal(0, spread, (rows, WIDTH)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def dynamic(model):
    """Unsigned weights saturate on no processor."""
    return models.dynamic(model, weight_type="QUInt8")


def prompts(length=12, padded=0):
    tokens = np.random.default_rng(1).integers(WIDTH, size=(4, 1, length))
    mask = (np.arange(length) >= padded).astype(np.int64)[None]
    empty = np.zeros((1, 1, 0, WIDTH), np.float32)
    return [{"input_ids": each, "attention_mask": mask, "past_0": empty} for each in tokens]


@pytest.mark.parametrize("samples", [prompts(), None], ids=["given", "generated"])
def test_a_sound_decoder_passes_though_its_dynamic_ranges_join_all_tokens(tmp_path, samples):
    result = outputs(tmp_path, dynamic(decoder()), decoder(), samples)
    assert (verdict(result), result.facts["caveats"]) == ({}, [])


@pytest.mark.parametrize(
    ("fault", "rule", "words"),
    [
        ({"masks": "causal, causal"}, "mask_ignored", "the mask is ignored"),
        ({"masks": "near, unpadded"}, "decoder_not_causal", "sees later tokens"),
        ({"positions": "from_zero"}, "cache_step_differs", "a step on the cache"),
    ],
)
def test_what_broke_is_named_from_plain_prompts(tmp_path, fault, rule, words):
    result = outputs(tmp_path, dynamic(decoder(**fault)), decoder(), prompts())
    assert verdict(result)[rule] == "error"
    assert words in message(result, rule)


def test_a_cache_that_is_wrong_in_the_source_too_is_a_warning(tmp_path):
    source = decoder(positions="from_zero")
    assert verdict(outputs(tmp_path, dynamic(source), source, prompts())) == {"cache_step_differs": "warning"}


@pytest.mark.parametrize(("window", "expected"), [(16, {}), (LONGEST, {"output_diverges": "error"})])
def test_a_text_is_run_past_the_window_that_the_config_names(tmp_path, window, expected):
    write(tmp_path / "f/config.json", json.dumps({"sliding_window": 16}))
    result = outputs(tmp_path, decoder(window=window), decoder(window=16), prompts())
    assert verdict(result) == expected
    assert not expected or "past the sliding_window of 16" in message(result, "output_diverges")


@pytest.mark.parametrize("padded", [0, 5])
def test_a_calibration_without_padding_loses_the_mask(tmp_path, padded):
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    class Reader(quantization.CalibrationDataReader):
        items = iter(prompts() + prompts(padded=padded))

        def get_next(self):
            return next(self.items, None)

    source = decoder(masks="unpadded, unpadded")
    path = models.save(source, tmp_path / "float.onnx")
    logging.disable(logging.WARNING)
    config = get_qnn_qdq_config(path, Reader(), activation_type=quantization.QuantType.QUInt16)
    config.op_types_to_quantize = ["Where", "Add", "Softmax"]
    quantization.quantize(path, tmp_path / "qnn.onnx", config)
    logging.disable(logging.NOTSET)
    model = onnx.load(tmp_path / "qnn.onnx")
    static = models.rules(models.check(tmp_path, model, source, ["invariants"]))
    ran = verdict(outputs(tmp_path, model, source, prompts()))
    assert ("mask_range_lost" in static, ran.get("mask_ignored")) == ((False, None) if padded else (True, "error"))


NORM = """
<ir_version: 9, opset_import: ["": 17]>
norm (float[2, 32] x) => (float[2, 32] y)
<float factor = {{{gain}}}, float tiny = {{0.001}}, float lowest = {{-65504}}>
{{
    scaled = Mul(x, factor)
    hidden = Cast<to = {type}>(scaled)
    [square] squares = Mul(hidden, hidden)
    mean = ReduceMean<axes = [-1]>(squares)
    epsilon = Cast<to = {type}>(tiny)
    guarded = Add(mean, epsilon)
    root = Sqrt(guarded)
    normed = Div(hidden, root)
    fill = Cast<to = {type}>(lowest)
    size = Abs(hidden)
    hiding = Sub(fill, size)
    unhidden = Max(normed, hiding)
    y = Cast<to = 1>(unhidden)
}}
"""


def norm(gain, type=onnx.TensorProto.FLOAT16):
    """At a gain of 20 only `hiding` overflows, downwards and harmlessly, as a mask does."""
    return onnx.parser.parse_model(NORM.format(gain=gain, type=type))


def in_a_branch(model):
    branch = onnx.helper.make_graph(model.graph.node, "branch", [], model.graph.output)
    other = onnx.parser.parse_graph("other () => (float[2, 32] same) { same = Identity(x) }")
    wrapper = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[2, 32] x) => (float[2, 32] result) <float huge = {1e9}>'
        "{ largest = ReduceMax<keepdims = 0>(x) \n always = Less(largest, huge) }"
    )
    wrapper.graph.node.append(
        onnx.helper.make_node("If", ["always"], ["result"], then_branch=branch, else_branch=other)
    )
    wrapper.graph.initializer.extend(model.graph.initializer)
    return wrapper


@pytest.mark.parametrize("place", [lambda model: model, in_a_branch], ids=["main graph", "branch"])
@pytest.mark.parametrize("gain", [20, 500])
def test_a_float16_overflow_is_an_error_if_it_does_harm(tmp_path, gain, place):
    result = outputs(tmp_path, place(norm(gain)), place(norm(gain, onnx.TensorProto.FLOAT)))
    named = [(finding.rule, finding.subject) for finding in result.findings]
    assert named[:1] == ([("float16_overflow", "square")] if gain == 500 else [])


@pytest.mark.parametrize("gain", [20, 500])
def test_the_overflow_is_that_of_the_real_webgpu_provider(tmp_path, gain):
    import onnxruntime

    if "WebGpuExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-webgpu")
    session = onnxruntime.InferenceSession(norm(gain).SerializeToString(), providers=["WebGpuExecutionProvider"])
    (found,) = session.run(None, {"x": np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)})
    assert found.any() == (gain == 20)
    assert "norm_in_float16" in models.rules(models.check(tmp_path, norm(gain), None, ["invariants"]))
