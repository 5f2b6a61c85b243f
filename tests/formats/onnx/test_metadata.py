"""Step 3: which differences of header and signature quantization explains."""

import numpy as np
import pytest
from onnx import helper

from tests.support import models
from tests.support.graphs import message, parse, verdicts

INPUTS, OUTPUTS = "float[batch, 4] x, int64[batch, tokens] ids", "float[batch, ?, inferred] y, float[2] z"


def check(folder, model, source, **settings):
    return models.check(folder, model, source, only=["metadata"], **settings).steps[0]


def notes(result):
    return models.rules(result, notes=True) - models.rules(result)


def signed(inputs=INPUTS, outputs=OUTPUTS, **options):
    return parse(f"g ({inputs}) => ({outputs}) {{}}", **options)


@pytest.mark.parametrize(
    ("quantize", "options", "expected"),
    [
        (models.static, {}, {"producer_changed"}),
        (models.static, {"activation_type": "QInt16"}, {"producer_changed", "opset_raised"}),
        (models.nbits, {}, {"domains_changed"}),
        (models.nbits, {"quant_format": "QDQ"}, {"opset_raised"}),
        (models.float16, {}, set()),
    ],
)
def test_what_quantizers_change_is_noted(tmp_path, quantize, options, expected):
    result = check(tmp_path, quantize(models.mlp(), **options), models.mlp())
    assert (verdicts(result), notes(result), result.facts["mismatch_count"]) == (set(), expected, 0)


@pytest.mark.parametrize(
    ("per_channel", "before", "after", "expected"),
    [
        (False, 17, 13, {"opset_changed"}),
        (False, 17, 18, {"opset_changed"}),
        (False, 17, 21, {"opset_changed"}),
        (False, 11, 13, {"opset_changed"}),
        (False, 9, 11, set()),
        (True, 11, 13, set()),
        (True, 11, 17, {"opset_changed?"}),
    ],
)
def test_the_default_opset(tmp_path, per_channel, before, after, expected):
    source = parse("g (float[2] x) => (float[2] y) { y = Add(x, x) }", opset=before)
    graph = "g (float[2] x) => (float[2] y) { w = DequantizeLinear(q, s) y = Add(x, w) }"
    model = parse(graph, opset=after, q=np.int8([[1, 2]]), s=np.float32([1, 2] if per_channel else 1))
    assert verdicts(check(tmp_path, model, source)) == expected


def test_a_fused_operator_explains_its_opset(tmp_path):
    source = parse("g (float[2] x) => (float[2] y) { y = Erf(x) }", opset=17)
    result = check(tmp_path, parse("g (float[2] x) => (float[2] y) { y = Gelu(x) }", opset=20), source)
    assert message(result, "opset_raised").endswith("for Gelu")


def test_the_ir_version(tmp_path):
    source, model = models.mlp(), models.nbits(models.mlp(), quant_format="QDQ")
    source.ir_version = 8
    result = check(tmp_path, model, source)
    assert (verdicts(result), notes(result)) == (set(), {"ir_version_raised", "opset_raised"})
    assert verdicts(check(tmp_path, models.dynamic(models.mlp()), source)) == {"ir_version_changed?"}


def test_other_domains(tmp_path):
    graph = "g (float[2] x) => (float[2] y) { y = custom.Op(x) }"
    source, model = parse(graph, domains=["custom"]), parse(graph, domains=["custom", "com.amd.quark"])
    model.opset_import[1].version = 2
    assert verdicts(check(tmp_path, model, source)) == {"opset_changed?"}
    result = check(tmp_path, model, source, extra_excluded_domains=("custom",))
    assert verdicts(result) == set()
    assert "custom" in result.facts["stripped_domains"]
    assert {"domain": "com.amd.quark", "version": 1} in result.facts["quark_injected_domains"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (" x", " image", {"io_renamed"}),
        (" z", " z_quantized", {"io_renamed"}),
        (", int64[batch, tokens] ids", "", {"io_removed"}),
        (", float[2] z", "", {"io_removed"}),
        (" ids", " ids, float w", {"io_added"}),
        (" z", " z, float debug", {"io_added?"}),
        (OUTPUTS, "float[2] z, float[batch, ?, inferred] y", {"io_reordered"}),
        (INPUTS, "int64[batch, tokens] ids, float[batch, 4] x", {"io_reordered"}),
        ("int64", "int32", {"io_type_changed"}),
        ("float[2] z", "float16[2] z", {"io_type_changed"}),
        ("float[2] z", "seq(float[2]) z", {"io_type_changed", "io_shape_changed?"}),
        ("[batch, 4]", "[batch, 5]", {"io_shape_changed"}),
        ("[batch, 4]", "[batch, 4, 1]", {"io_shape_changed"}),
        ("[2] z", "[?] z", {"io_shape_changed?"}),
        ("tokens", "length", {"io_shape_changed?"}),
        ("tokens", "128", {"dynamic_axis_frozen"}),
        ("[batch, ?", "[1, ?", {"dynamic_axis_frozen"}),
        ("?", "tokens", set()),
        ("?", "7", set()),
        ("inferred", "384", set()),
    ],
)
def test_the_signature(tmp_path, old, new, expected):
    result = check(tmp_path, signed(INPUTS.replace(old, new), OUTPUTS.replace(old, new)), signed())
    assert verdicts(result) == expected
    assert notes(result) == (set() if expected else {"io_shape_refined"})
    assert result.facts["mismatch_count"] == len(result.facts["mismatches"]) == int(not result.ok)


def test_initializers_may_leave_the_inputs(tmp_path):
    result = check(tmp_path, signed(), signed(f"float[1] w, {INPUTS}", w=np.float32([1])))
    assert (verdicts(result), notes(result)) == (set(), {"initializer_inputs_dropped"})


def test_metadata_props_and_descriptions(tmp_path):
    source, model = signed(), signed()
    helper.set_model_props(source, {"classes": "cat, dog", "size": "224"})
    helper.set_model_props(model, {"size": "224", "onnx.infer": "onnxruntime.quant", "classes": "cat, dog"})
    source.doc_string = "Tells cats from dogs"
    result = check(tmp_path, model, source)
    assert (verdicts(result), notes(result)) == (set(), {"header_changed"})
    model.metadata_props.pop()
    result = check(tmp_path, model, source)
    assert verdicts(result) == {"metadata_props_lost?"}
    assert "classes" in message(result, "metadata_props_lost")
