"""The `target` step, and its profiles beside the real providers."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.support import models
from tests.support import target_models as built
from tests.support.cli import quantvet, refusal
from tests.support.target_models import CASES, KERNEL_CASES
from validator.formats.onnx.checks.target.parts import InputPart, ModelPart, NodePart
from validator.formats.onnx.checks.target.tensors import TensorPart
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.schemes import sites
from validator.profiles import TARGETS, Scope, load_profile
from validator.settings import RunSettings

SYMMETRIC = {"ActivationSymmetric": True, "QuantizeBias": False}


def check(folder, model, target):
    return models.check(folder, model, only=["target"], targets=(target,)).steps[0]


def taken_by_qnn(name):
    """As onnxruntime-qnn 2.7.0 answered, compiling for HTP V73 with the fallback to the CPU off."""
    return name not in {
        *("dynamic axis", "qdq float8", "weights float8", "weights int8 blocks", "weights int4 blocks", "loop"),
        *("blocks u8s8", "blocks u16s8 of 2", "blocks u16s4 of 4", "blocks conv u16"),
        *("qoperator per channel", "qoperator add", "qoperator cnn", "qoperator gemm"),
        *("dynamic lstm", "dynamic activations", "gather 4", "bnb4", "bnb4 float16"),
        *("nbits 4 g_idx", "nbits 4 u8", "nbits 4 rank 2", "nbits 4 rank 4", "nbits 4 padded"),
    }


def taken_by_webgpu(name):
    """As onnxruntime-webgpu 1.27.0 answered, loading and running with the fallback to the CPU off."""
    is_candidate = name.startswith(("float", "weights", "nbits", "gather", "negative"))
    exceptions = ("weights int16", "weights float8", "weights conv int16", "nbits 4 g_idx", "nbits 4 u16", "nbits 4 u8")
    return is_candidate and name not in exceptions


def taken_by_openvino(name):
    """As OpenVINO 2026.5 answered, compiling for a CPU and running."""
    refused = ("qoperator cnn", "qoperator gemm", "blocks u16s8 axis 1", "nbits 4 g_idx", "bnb4", "bnb4 float16")
    return name not in refused and not (name.startswith("qoperator") and name.endswith("per channel"))


RECORDED = {"qnn": taken_by_qnn, "webgpu": taken_by_webgpu, "openvino": taken_by_openvino}
# The profiles only warn of these, so either answer agrees with them.
DOUBTFUL = {"qnn": {"if"}, "webgpu": {"if", "loop"}, "openvino": {"nbits 2", "nbits 2 zero points"}}
# It ends the process.
FATAL = {"openvino": {"nbits 4 g_idx"}}


@pytest.mark.parametrize("name", CASES)
def test_the_profiles_give_the_real_providers_answers(tmp_path, name):
    result = models.check(tmp_path, CASES[name](), only=["target"], targets=(*RECORDED, "cpu")).steps[0]
    verdicts = {target["name"]: target["ok"] for target in result.facts["targets"]}
    expected = {target: taken(name) or name in DOUBTFUL[target] for target, taken in RECORDED.items()}
    assert verdicts == expected | {"cpu": runs_on_the_cpu(tmp_path / "q/model.onnx")}


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_the_cpu_profile_gives_the_answer_of_each_kernel(tmp_path, name):
    result = check(tmp_path, KERNEL_CASES[name](), "cpu")
    if not any("recent releases" in finding.message for finding in result.findings):
        assert result.ok == runs_on_the_cpu(tmp_path / "q/model.onnx")


def runs_on_the_cpu(path):
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    try:
        onnxruntime.InferenceSession(path).run(None, models.samples(onnx.load(path), 1)[0])
    except Exception:
        return False
    return True


def has_provider(target):
    import onnxruntime

    if package := {"qnn": "onnxruntime_qnn", "openvino": "openvino"}.get(target):
        return importlib.util.find_spec(package) is not None
    return "WebGpuExecutionProvider" in onnxruntime.get_available_providers()


@pytest.mark.parametrize("target", RECORDED)
def test_the_recorded_answers_are_the_providers(tmp_path, target):
    if not has_provider(target):
        pytest.skip(f"needs the runtime of the target {target}")
    names = [name for name in CASES if name not in DOUBTFUL[target] | FATAL.get(target, set())]
    paths = [models.save(CASES[name](), tmp_path / f"{name}.onnx") for name in names]
    script = Path(built.__file__).with_name("ask_provider.py")
    subprocess.run([sys.executable, script, target, *paths], check=True, capture_output=True)
    taken = {name for name, path in zip(names, paths, strict=True) if path.with_suffix(".taken").exists()}
    assert taken == set(filter(RECORDED[target], names))


def symmetric(source=built.convs, **extra):
    return built.static(source, per_channel=True, extra_options=SYMMETRIC | extra)


def with_negative_scale():
    return models.edit(built.weights_only(TensorProto.INT4, 64), "scale", np.negative)


@pytest.mark.parametrize(
    ("target", "build", "rules", "words"),
    [
        ("tensorrt", symmetric, set(), ""),
        ("tensorrt", lambda: built.weights_only(TensorProto.INT4, 64), set(), ""),
        ("tensorrt", CASES["qdq float8"], set(), ""),
        ("tensorrt", lambda: symmetric(QuantizeBias=True), {"target_refuses"}, "conv1.bias_quantized"),
        ("tensorrt", lambda: symmetric(ActivationSymmetric=False), {"target_refuses"}, "zero points of 0"),
        ("tensorrt", CASES["weights int4 blocks"], {"target_refuses"}, "blocks of 64 or 128"),
        ("tensorrt", CASES["weights int8 blocks"], {"target_refuses"}, "takes blocks for int4"),
        ("tensorrt", CASES["weights uint8"], {"target_refuses"}, "only on a DLA"),
        ("tensorrt", CASES["weights int16"], {"target_refuses"}, "is int16"),
        ("tensorrt", with_negative_scale, {"target_refuses"}, "scales above 0"),
        ("tensorrt", CASES["dynamic"], {"target_refuses"}, "DynamicQuantizeLinear"),
        ("tensorrt", CASES["nbits 4"], {"target_refuses"}, "MatMulNBits"),
        ("ryzen-ai", CASES["qdq u8s8"], set(), ""),
        ("ryzen-ai", CASES["qdq conv s8s8"], {"target_doubtful"}, "attributes"),
        ("ryzen-ai", CASES["dynamic"], {"target_falls_back"}, "dynamic quantization"),
        ("ryzen-ai", CASES["nbits 8"], {"target_falls_back"}, "4 bits only"),
        ("openvino", CASES["nbits 2"], {"target_doubtful"}, "on some CPUs"),
        ("openvino", CASES["dynamic"], set(), ""),
        ("openvino", CASES["dynamic axis"], {"target_doubtful"}, "not on an NPU"),
        ("openvino", CASES["qoperator"], {"target_doubtful"}, "QLinearMatMul"),
        ("cpu", lambda: models.dynamic(built.matmuls(), reduce_range=True), set(), ""),
        ("cpu", CASES["dynamic"], {"target_doubtful"}, "without VNNI"),
        ("wasm", CASES["qoperator s8s8"], {"target_doubtful"}, "WebAssembly is slow"),
        ("webgpu", CASES["nbits 8"], {"target_doubtful"}, "native provider"),
    ],
)
def test_documented_limits(tmp_path, target, build, rules, words):
    result = check(tmp_path, build(), target)
    assert models.rules(result) == rules
    assert words in " ".join(finding.message for finding in result.findings)


def test_a_finding_names_every_part_and_the_option_that_fixes_it(tmp_path):
    (finding,) = check(tmp_path, symmetric(QuantizeBias=True), "tensorrt").findings
    assert set(finding.related) == {"conv1.bias_quantized", "conv2.bias_quantized"}
    assert "'QuantizeBias': False" in finding.hint


@pytest.mark.parametrize(("mib", "rules"), [(4000, set()), (4200, {"target_refuses"})])
def test_the_memory_of_webassembly(tmp_path, monkeypatch, mib, rules):
    monkeypatch.setattr(OnnxModel, "size", mib * 2**20)
    assert models.rules(check(tmp_path, CASES["nbits 4"](), "wasm")) == rules


@pytest.mark.parametrize(
    ("target", "rules"), [("qnn", set()), ("tensorrt", {"dynamic_axis_frozen", "inference_failed"})]
)
def test_fixed_shapes_are_no_fault_where_the_target_needs_them(tmp_path, target, rules):
    frozen = built.fixed(models.static(models.mlp(), reduce_range=True))
    settings = {"targets": (target,), "run": RunSettings(enabled=True)}
    assert models.rules(models.check(tmp_path, frozen, models.mlp(), ["metadata", "outputs"], **settings)) == rules


def test_every_limit_is_well_formed(tmp_path):
    model = models.opened(models.save(CASES["nbits 4"](), tmp_path / "model.onnx"))
    node = model.nodes[0]
    parts = {
        Scope.MODEL: ModelPart(model, "model.onnx"),
        Scope.INPUT: InputPart(model, model.graph.inputs[0]),
        Scope.NODE: NodePart(model, node),
        Scope.TENSOR: TensorPart(model, sites(model)[node][0]),
    }
    assert set(TARGETS) == {"tensorrt", "qnn", "ryzen-ai", "openvino", "webgpu", "wasm", "cpu", "vllm"}
    for profile in map(load_profile, set(TARGETS) - {"vllm"}):
        for limit in profile.limits:
            assert all(value for name, value in limit._asdict().items() if name != "measured")
            assert limit.source.startswith("https://")
            assert profile.tested or not limit.measured or limit in load_profile("cpu").limits
            assert all(hasattr(parts[limit.scope], condition.property) for condition in limit.when)


def test_the_command_lists_targets_and_their_limits():
    assert [line.split()[0] for line in quantvet("targets").stdout.splitlines()] == list(TARGETS)
    assert "https://github.com/NVIDIA/TensorRT" in quantvet("targets", "tensorrt").stdout
    assert "`tensorrt`" in refusal("targets", "TensorRT")
