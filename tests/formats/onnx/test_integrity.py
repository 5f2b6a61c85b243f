"""The integrity step. onnxruntime is the judge: an error is what it refuses, and a warning what it runs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tests.support import graphs, models
from tests.support.graphs import message, parse, verdicts
from tests.support.specimens import BRANCHES, FUNCTION, LOOP
from validator.engine import check_pairs
from validator.formats.onnx.graph import signatures, versions
from validator.settings import Pair, Settings

PLAIN = "g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { t = Add(x, w) y = Relu(t) }"


def check(folder, model, source=None):
    return models.check(folder, model, source, only=["integrity"])


def unary(body, constants="", **options):
    return parse(f"g (float[2] x) => (float[2] y) <{constants}> {{ {body} }}", **options)


def edited(change, graph=PLAIN):
    model = parse(graph)
    change(model.graph)
    return model


def declare(name, element_type, shape=(2,), where="value_info"):
    return edited(lambda graph: getattr(graph, where).append(helper.make_tensor_value_info(name, element_type, shape)))


def conv(channels, attributes=""):
    weight = np.ones((1, channels, 1, 1), np.float32)
    return parse(f"g (float[1, 3, 4, 4] x) => (float[1, 1, 4, 4] y) {{ y = Conv{attributes}(x, w) }}", w=weight)


def dequantized(dtype, attributes="", **options):
    return unary(
        f"t = DequantizeLinear{attributes}(q, s) y = Add(x, t)", f"{dtype}[2] q = {{1, 2}}, float s = {{1}}", **options
    )


def nbits(k=16, scale_type=np.float32):
    return parse(
        f"g (float[1, {k}] x) => (float[1, 1] y) {{"
        " y = com.microsoft.MatMulNBits<K = 16, N = 1, bits = 4, block_size = 16>(x, w, s) }",
        w=np.ones((1, 1, 8), np.uint8),
        s=np.ones((1, 1), scale_type),
    )


def int4(**options):
    model = unary("t = com.microsoft.DequantizeLinear(q, s) y = Add(x, t)", "float s = {1}", **options)
    model.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, [2], [1, -2]))
    return model


SOUND = {
    "plain": parse(PLAIN),
    "branches": parse(BRANCHES % ("t = Relu(x)", "{ p = Abs(t) }", "")),
    "name reused after the branch": parse(BRANCHES % ("", "{ t = Abs(x) p = Abs(t) }", "t = Relu(y)")),
    "initializer hides an outer value": parse(BRANCHES % ("t = Relu(x)", "<float[2] t = {1, 2}> { p = Abs(t) }", "")),
    "node name reused in a branch": parse(BRANCHES % ("[n] t = Relu(x)", "{ [n] p = Abs(t) }", "")),
    "loop": parse(LOOP % "float"),
    "function": parse(FUNCTION % ("float", "Add"), domains=["local"]),
    "constants of one name": unary(
        "[k] a = Constant<value_float = 1.0>() [k] b = Constant<value_float = 2.0>() y = Sum(x, a, b)"
    ),
    "stale shape": declare("t", TensorProto.FLOAT, (3, 4)),
    "stale type of an initializer": declare("w", TensorProto.FLOAT16),
    "initializer as input": declare("w", TensorProto.FLOAT, where="input"),
    "gelu": unary("y = Gelu(x)", opset=20),
    "axis": dequantized("int8", "<axis = 0>", opset=13),
    "int16": dequantized("int16"),
    "int4": int4(),
    "conv": conv(3, "<strides = [1, 1]>"),
    "nbits": nbits(),
    "layer norm": unary("y = LayerNormalization(x, x)", opset=17),
    "minus one for a dynamic axis": edited(
        lambda g: setattr(g.input[0].type.tensor_type.shape.dim[0], "dim_value", -1)
    ),
}
BROKEN = {
    "dangling input": (unary("y = Add(x, gone)"), "dangling_input"),
    "dangling output": (unary("z = Relu(x)"), "dangling_input"),
    "dangling capture": (parse(BRANCHES % ("", "{ p = Abs(gone) }", "")), "dangling_input"),
    "outer value as a branch's output": (parse(BRANCHES % ("p = Relu(x)", "{}", "")), "dangling_input"),
    "two producers": (unary("y = Relu(x) y = Abs(x)"), "duplicate_value"),
    "node writes an initializer": (unary("w = Relu(x) y = Add(x, w)", "float[2] w = {1, 2}"), "duplicate_value"),
    "branch redefines an input": (parse(BRANCHES % ("", "{ c = Abs(x) p = Abs(c) }", "")), "duplicate_value"),
    "two nodes of one name": (unary("[n] t = Relu(x) [n] y = Abs(t)"), "duplicate_node_name"),
    "two in a branch": (parse(BRANCHES % ("", "{ [n] t = Abs(x) [n] p = Abs(t) }", "")), "duplicate_node_name"),
    "cycle": (unary("t = Add(x, y) y = Relu(t)"), "graph_cycle"),
    "cycle through a branch": (parse(BRANCHES % ("t = Relu(y)", "{ p = Abs(t) }", "")), "graph_cycle"),
    "mixed types": (unary("y = Add(x, w)", "double[2] w = {1, 2}"), "type_mismatch"),
    "declared type": (declare("t", TensorProto.FLOAT16), "type_mismatch"),
    "output type": (unary("y = Cast<to = 10>(x)"), "type_mismatch"),
    "input beside its initializer": (declare("w", TensorProto.FLOAT16, where="input"), "type_mismatch"),
    "in a branch": (parse(BRANCHES % ("", "{ p = Add(x, c) }", "")), "type_mismatch"),
    "loop value": (parse(LOOP % "double"), "type_mismatch"),
    "in a function": (parse(FUNCTION % ("double", "Add"), domains=["local"]), "type_mismatch"),
    "contrib operator": (nbits(scale_type=np.float16), "type_mismatch"),
    "broadcast": (unary("y = Add(x, w)", "float[3] w = {1, 2, 3}"), "shape_mismatch"),
    "channels": (conv(2), "shape_mismatch"),
    "K": (nbits(k=32), "shape_mismatch"),
    "input's shape": (declare("w", TensorProto.FLOAT, (3,), "input"), "shape_mismatch"),
    "gelu too early": (unary("y = Gelu(x)", opset=19), "operator_not_in_opset"),
    "withdrawn": (unary("y = Upsample(x, s)", "float[1] s = {1}", opset=11), "operator_not_in_opset"),
    "axis too early": (dequantized("int8", "<axis = 0>", opset=12), "node_invalid"),
    "too few inputs": (unary("y = Add(x)"), "node_invalid"),
    "contrib input left out": (unary("y = com.microsoft.DequantizeLinear(q)", "int8[2] q = {1, 2}"), "node_invalid"),
    "stride of zero": (conv(3, "<strides = [0, 0]>"), "node_invalid"),
    "int16 too early": (dequantized("int16", opset=19), "type_not_in_opset"),
    "no IR version": (
        onnx.ModelProto(graph=parse(PLAIN).graph, opset_import=parse(PLAIN).opset_import),
        "declaration_invalid",
    ),
    "no output": (edited(lambda graph: graph.ClearField("output")), "declaration_invalid"),
    "value of no type": (declare("t", TensorProto.UNDEFINED), "declaration_invalid"),
}
TOLERATED = {
    "unsorted": (unary("y = Relu(t) t = Abs(x)"), "nodes_not_sorted"),
    "unsorted capture": (parse(BRANCHES % ("", "{ p = Abs(t) }", "t = Relu(x)")), "nodes_not_sorted"),
    "equal initializers": (edited(lambda graph: graph.initializer.append(graph.initializer[0])), "duplicate_value"),
    "early layer norm": (unary("y = LayerNormalization(x, x)", opset=14), "operator_not_standard"),
    "rms norm": (unary("y = SimplifiedLayerNormalization(x, x)"), "operator_not_standard"),
    "domain": (unary("y = com.microsoft.Gelu(x)", domains=[]), "domain_not_imported"),
    "int4 under IR 8": (int4(opset=17, ir_version=8), "ir_version_too_old"),
    "initializers under IR 3": (parse(PLAIN, opset=8, ir_version=3), "ir_version_too_old"),
    "no graph name": (edited(lambda graph: graph.ClearField("name")), "declaration_invalid"),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_runs_has_no_finding(tmp_path, name):
    model = SOUND[name]
    assert graphs.run(model, {"x": np.ones(2, np.float32)} if "minus" in name else None) is not None
    assert verdicts(check(tmp_path, model)) == set()


@pytest.mark.parametrize("name", BROKEN)
def test_what_onnxruntime_refuses_is_an_error(tmp_path, name):
    model, rule = BROKEN[name]
    assert graphs.run(model) is None
    assert verdicts(check(tmp_path, model)) == {rule}


@pytest.mark.parametrize("name", TOLERATED)
def test_what_only_the_standard_forbids_is_a_warning(tmp_path, name):
    model, rule = TOLERATED[name]
    assert graphs.run(model) is not None
    assert verdicts(check(tmp_path, model)) == {f"{rule}?"}


def test_unsorted_nodes_hide_no_error(tmp_path):
    report = check(tmp_path, unary("[sum] y = Add(t, w) t = Abs(x)", "double[2] w = {1, 2}"))
    assert verdicts(report) == {"nodes_not_sorted?", "type_mismatch"}
    assert message(report, "type_mismatch").startswith("sum reads t (FLOAT) and w (DOUBLE)")


def test_messages_name_the_opset_that_is_needed(tmp_path):
    for name, opset in (("gelu too early", 20), ("axis too early", 13), ("int16 too early", 21)):
        model, rule = BROKEN[name]
        assert message(check(tmp_path, model), rule).endswith(str(opset))


def test_initializers_of_one_name_that_differ(tmp_path):
    model = edited(lambda graph: graph.initializer.append(numpy_helper.from_array(np.float32([5, 5]), "w")))
    assert verdicts(check(tmp_path, model)) == {"duplicate_value"}


def test_a_function_that_calls_itself(tmp_path):
    assert verdicts(check(tmp_path, parse(FUNCTION % ("float", "local.F"), domains=["local"]))) == {"graph_cycle"}


def test_a_model_newer_than_onnx_is_not_passed_as_checked(tmp_path):
    report = check(tmp_path, unary("y = Novel(x)", opset=1000))
    assert verdicts(report) == {"version_unknown?", "operator_not_in_opset?"}
    assert report.steps[0].incomplete


def test_unknown_operators_are_counted_and_their_declared_types_used(tmp_path):
    model = unary("t = custom.Op(x) y = Add(t, x)", "double[2] t", domains=["custom"])
    report = check(tmp_path, model)
    assert verdicts(report) == {"type_mismatch"}
    assert report.steps[0].facts["unknown_operators"] == {"custom.Op": 1}


def test_a_defect_of_the_source_is_inherited_and_a_new_one_is_not(tmp_path):
    source = unary("[n] t = Relu(x) [n] y = Abs(t)")
    report = check(tmp_path, unary("[n] t = Relu(x) [n] u = Abs(t) y = Add(u, gone)"), source)
    assert verdicts(report) == {"duplicate_node_name?", "dangling_input"}
    assert message(report, "duplicate_node_name").startswith("inherited from the source")


def external(folder, change=lambda entries: None):
    """A model whose weights are external, after `change` has seen each tensor's entries by name."""
    path = models.save(models.mlp(widths=(64, 64, 64, 16)), folder / "model.onnx", external=True)
    model = onnx.load(path, load_external_data=False)
    change({t.name: {entry.key: entry for entry in t.external_data} for t in model.graph.initializer})
    path.write_bytes(model.SerializeToString())
    return path


def check_files(path, source=None):
    return check_pairs([Pair(path, source, Settings(workspace=path.parent.parent))], only=["integrity"]).models[0]


@pytest.mark.parametrize(
    ("offset", "expected"), [(16384, set()), (16368, {"external_data_overlap"}), (0, {"external_data_overlap"})]
)
def test_overlapping_ranges(tmp_path, offset, expected):
    path = external(tmp_path, lambda entries: setattr(entries["dense2.weight"]["offset"], "value", str(offset)))
    assert verdicts(check_files(path)) == expected


def test_tensors_may_share_a_range_that_was_written_once(tmp_path):
    def share(entries):
        entries["dense2.weight"]["offset"].value, entries["dense3.weight"]["offset"].value = "0", "16384"

    path, data = external(tmp_path, share), tmp_path / "model.onnx.data"
    data.write_bytes(data.read_bytes()[16384:])
    assert verdicts(check_files(path)) == set()


def test_saving_twice_leaves_unreferenced_bytes(tmp_path):
    external(tmp_path)
    path, data = external(tmp_path / "again"), tmp_path / "again" / "model.onnx.data"
    data.write_bytes(data.read_bytes() * 2)
    assert verdicts(check_files(path)) == {"external_data_unreferenced?"}


def test_padding_for_alignment_is_not_unreferenced(tmp_path):
    def align(entries):
        for index in range(3):
            entries[f"dense{index + 1}.weight"]["offset"].value = str(index * 65536)

    path = external(tmp_path, align)
    (tmp_path / "model.onnx.data").write_bytes(bytes(2 * 65536 + 4096))
    assert verdicts(check_files(path)) == set()


def test_a_missing_file_is_one_finding_that_says_whose_it_is(tmp_path):
    path, source = external(tmp_path / "q"), external(tmp_path / "f")
    (tmp_path / "f" / "model.onnx.data").unlink()
    (finding,) = check_files(path, source).findings
    assert (finding.rule, finding.subject, finding.severity) == ("external_data_missing", "model.onnx.data", "error")
    assert "the source's" in finding.message and "dense3.weight" in finding.message


@pytest.mark.parametrize(
    ("octets", "expected"), [(3, set()), (2, {"payload_size_mismatch"}), (5, {"payload_size_mismatch"})]
)
def test_five_nibbles_take_three_bytes(tmp_path, octets, expected):
    model = parse("g (float s) => (float[5] y) { y = DequantizeLinear(q, s) }")
    model.graph.initializer.add(name="q", data_type=TensorProto.INT4, dims=[5], raw_data=bytes(octets))
    assert verdicts(check(tmp_path, model)) == expected


def test_the_contrib_table_claims_no_more_than_onnxruntime_does():
    schemas = {(s.domain, s.name): s for s in get_all_operator_schema() if s.since_version == 1}
    compared = [key for key in signatures.CONTRIB if key in schemas]
    assert len(compared) > 25
    for domain, op in compared:
        schema, signature = schemas[domain, op], signatures.contrib_signature(op, domain)
        pairs = [
            *zip(signature.inputs, schema.inputs, strict=False),
            *zip(signature.outputs, schema.outputs, strict=False),
        ]
        variables = {}
        for ours, theirs in pairs:
            assert not ours.required or theirs.option.name == "Single" or (op, theirs.name) == ("QGemm", "Y"), op
            assert ours.allowed is None or ours.allowed == set(theirs.types), (op, theirs.name)
            assert not ours.variable or variables.setdefault(ours.variable, theirs.typeStr) == theirs.typeStr, op


def test_ir_versions_are_those_of_onnx():
    for _, ir_version, opset, *_ in helper.VERSION_TABLE:
        assert versions.ir_version_of(opset) == helper.OP_SET_ID_VERSION_MAP["ai.onnx", opset] <= ir_version
