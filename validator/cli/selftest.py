"""`quantvet self-test`: see each step pass a sound model and fail a damaged one."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import click

import validator
from validator.api.run import run_check
from validator.cli.one_step import ONNX_LOG
from validator.cli.streams import emit
from validator.plan.options import Options
from validator.system.errors import UsageError
from validator.system.paths import typed_path

_QUANT_CONFIG = '{"exclude": ["*.bias"]}'
# For each step, a fault that it must catch.
_FAULTS = {
    "integrity": "truncated",
    "fuzzy": "not quantized",
    "auxiliary": "side file changed",
    "metadata": "output renamed",
    "md5": "excluded bias changed",
    "invariants": "scale is NaN",
    "weights": "weight transposed",
    "outputs": "bias subtracted",
}


def _write(folder: Path, fault: str = "", quantized: bool = True) -> Path:
    """One dense layer, with its weight in int8."""
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper

    random = np.random.default_rng(0)
    weight, bias = random.normal(0, 0.2, (32, 32)).astype(np.float32), random.normal(0, 4, 32).astype(np.float32)
    tensors = {"dense.bias": bias + np.float32(fault == "excluded bias changed"), "dense.weight": weight}
    output = "z" if fault == "output renamed" else "y"
    nodes = [
        helper.make_node("MatMul", ["x", "dense.weight"], ["product"], "MatMul_0"),
        helper.make_node("Sub" if fault == "bias subtracted" else "Add", ["product", "dense.bias"], [output], "Add_0"),
    ]
    if quantized and fault != "not quantized":
        scale = np.abs(tensors.pop("dense.weight")).max() / np.float32(127)
        parts = {
            "dense.weight_quantized": np.rint((weight.T if fault == "weight transposed" else weight) / scale).astype(
                "i1"
            ),
            "dense.weight_scale": np.array(np.nan if fault == "scale is NaN" else scale, np.float32),
            "dense.weight_zero_point": np.array(0, np.int8),
        }
        tensors |= parts
        nodes.insert(0, helper.make_node("DequantizeLinear", list(parts), ["dense.weight"], "DequantizeLinear_0"))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 32]) for name in ("x", output))
    graph = helper.make_graph(nodes, "dense", [x], [y], [numpy_helper.from_array(v, k) for k, v in tensors.items()])
    data = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    folder.mkdir()
    (folder / "config.json").write_text(f'{{"hidden_size": {64 if fault == "side file changed" else 32}}}')
    (folder / "model.onnx").write_bytes(data[: len(data) // 2] if fault == "truncated" else data)
    return folder / "model.onnx"


def _trials(root: Path, run: bool) -> Iterator[tuple[str, bool]]:
    source, sound = _write(root / "source", quantized=False), _write(root / "sound")
    broken = {step: _write(root / step, fault) for step, fault in _FAULTS.items() if run or step != "outputs"}

    def verdicts(model: Path, run: bool) -> dict[str, bool | None]:
        paths = (str(model),)
        options = Options(paths=paths, source=str(source), quant_config=_QUANT_CONFIG, run=run, workspace=root)
        return {step.step: step.ok for step in run_check(options).models[0].steps}

    passed = verdicts(sound, run)
    for step, model in broken.items():
        yield f"{step} passes a sound model", passed[step] is True
        yield f"{step} fails a damaged one ({_FAULTS[step]})", verdicts(model, step == "outputs")[step] is False

    def views(model: Path) -> dict[str, bool]:
        return {
            "fuzzy": validator.get_fuzzy_node_op_summary(model)["ok"],
            "auxiliary": validator.check_auxiliary_files_copied(source.parent, model.parent)["ok"],
            "metadata": validator.check_model_metadata_equal_except_quantization(source, model)["ok"],
            "md5": validator.check_non_quantized_initializers_md5_unchanged(source, model, _QUANT_CONFIG)["ok"],
        }

    for step, ok in views(sound).items():
        yield f"the function for {step} agrees", ok and not views(broken[step])[step]
    yield "every exported name is there", all(hasattr(validator, name) for name in validator.__all__)


@click.command("self-test")
@click.option("--libggml", metavar="PATH", help="Also check the GGUF codecs against this library of llama.cpp's.")
@click.option("--quick", is_flag=True, help="With --libggml, skip the slow encoders that Python has no match for.")
def self_test(libggml: str | None, quick: bool) -> int:
    """See each step pass and fail on small models."""
    if libggml is not None and not os.path.exists(typed_path(libggml)):
        raise UsageError(f"--libggml is {libggml}, which does not exist.")
    ok, can_run = True, find_spec("onnxruntime") is not None
    with tempfile.TemporaryDirectory(prefix="quantvet-") as folder:
        for what, held in _trials(Path(folder), can_run):
            ONNX_LOG.line("self-test", f"{what}: {'ok' if held else 'FAIL'}")
            ok &= held
    if not can_run:
        ONNX_LOG.line("self-test", "outputs was not tested: onnxruntime is not installed")
    if libggml is not None:
        from validator.cli.ggml import self_test as codecs_agree

        ok &= codecs_agree(typed_path(libggml), quick)
    emit(f"exported symbols self-test (__all__): {'ok' if ok else 'FAIL'}")
    return 0 if ok else 1
