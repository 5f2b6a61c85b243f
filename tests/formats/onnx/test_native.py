"""The only uses of onnx's private names, and what they do to the process."""

import subprocess
import sys

from onnx import TensorProto, TypeProto, defs, helper

from validator.formats.onnx.file import native


def printed(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_the_library_imports_onnx_as_anyone_would():
    assert printed(
        "import sys; hooks = list(sys.meta_path)\n"
        "from validator.formats.onnx.file.native import cpp, pb\n"
        "cpp(); print('onnx' in sys.modules, sys.meta_path == hooks)\n"
        "import onnx; print(onnx.onnx_cpp2py_export is cpp(), onnx.onnx_ml_pb2 is pb)"
    ) == ["True", "True", "True", "True"]


def test_the_fast_load_skips_the_package_which_still_imports_afterwards():
    assert printed(
        "import sys; hooks = list(sys.meta_path)\n"
        "from validator.formats.onnx.file.native import cpp, skip_onnx_package; skip_onnx_package()\n"
        "from validator.formats.onnx.file.native import pb\n"
        "print(cpp().defs.has_schema('Conv', ''), 'onnx' in sys.modules, sys.meta_path == hooks)\n"
        "import onnx, onnx.inliner, onnx.parser, onnx.version_converter\n"
        'model = onnx.parser.parse_model(\'<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y)'
        " { y = Relu(x) }')\n"
        "onnx.checker.check_model(model, full_check=True); print(type(model) is pb.ModelProto)"
    ) == ["True", "False", "True", "True"]


def test_one_node_is_inferred_from_serialized_protos():
    node = helper.make_node("Reshape", ["x", "shape"], ["y"])
    shape = helper.make_tensor("shape", TensorProto.INT64, [2], [3, -1])
    types = {
        "x": helper.make_tensor_type_proto(TensorProto.FLOAT, [6]).SerializeToString(),
        "shape": helper.make_tensor_type_proto(TensorProto.INT64, [2]).SerializeToString(),
    }
    values = {"shape": shape.SerializeToString()}
    inferred = native.infer_node_outputs(defs.get_schema("Reshape", 17), node.SerializeToString(), types, values)
    assert TypeProto.FromString(inferred["y"]) == helper.make_tensor_type_proto(TensorProto.FLOAT, [3, 2])
