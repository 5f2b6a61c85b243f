"""Sources that are no ONNX model: a checkpoint through transformers, a PyTorch module and a callable."""

from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from tests.support import conversions, models
from tests.support.running import chain, insert_after, verdict
from tests.support.tools import needs_torch
from validator import verify_outputs
from validator.engine import check_pairs
from validator.runners import worker
from validator.settings import Pair, RunSettings, Settings


def against_checkpoint(model, checkpoint):
    settings = Settings(workspace=checkpoint.parent, run=RunSettings(True))
    return check_pairs([Pair(model, checkpoint, settings)], only=["outputs"]).models[0].steps[0]


def test_without_torch_a_checkpoint_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "find_spec", lambda name: None if name == "torch" else find_spec(name))
    checkpoint = conversions.unpack("onnx", "bert", tmp_path)
    result = against_checkpoint(checkpoint / "optimum.onnx", checkpoint)
    assert (result.status, result.incomplete) == ("skipped", True)
    assert "quantvet[torch]" in result.reason


@needs_torch
@pytest.mark.parametrize("family", conversions.families("onnx"))
def test_an_export_computes_what_its_checkpoint_does(tmp_path, family):
    checkpoint = conversions.unpack("onnx", family, tmp_path)
    result = against_checkpoint(checkpoint / "optimum.onnx", checkpoint)
    assert (result.status, result.incomplete, verdict(result)) == ("ok", False, {})


@needs_torch
def test_an_export_that_computes_something_else_fails(tmp_path):
    checkpoint = conversions.unpack("onnx", "bert", tmp_path)
    model = onnx.load(checkpoint / "optimum.onnx")
    last = next(node for node in model.graph.node if model.graph.output[0].name in node.output)
    broken = models.save(insert_after(model, last.name, "Relu"), tmp_path / "broken.onnx")
    assert verdict(against_checkpoint(broken, checkpoint)) == {"output_diverges": "error"}


@needs_torch
def test_an_export_that_lost_its_mask_and_its_token_types(tmp_path):
    checkpoint = conversions.unpack("onnx", "bert", tmp_path)
    model = onnx.load(checkpoint / "optimum.onnx")
    for node in model.graph.node:
        node.input[:] = [{"attention_mask": "ones", "token_type_ids": "zeros"}.get(name, name) for name in node.input]
    model.graph.input.remove(next(each for each in model.graph.input if each.name == "token_type_ids"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1), "one"))
    model.graph.node.insert(0, onnx.helper.make_node("Max", ["attention_mask", "one"], ["ones"]))
    model.graph.node.insert(0, onnx.helper.make_node("Sub", ["input_ids", "input_ids"], ["zeros"]))
    result = against_checkpoint(models.save(model, tmp_path / "broken.onnx"), checkpoint)
    assert verdict(result) == {"mask_ignored": "error", "token_types_ignored": "warning"}


@pytest.mark.parametrize(
    "source", [lambda x: -x, lambda renamed: (-renamed, None), lambda *, x: {"other": x, "y": -x}, np.negative]
)
def test_a_callable_as_the_source(tmp_path, source):
    ok, report = verify_outputs(source, models.save(chain("Neg"), tmp_path / "model.onnx"))
    assert (ok, report.max_diff, report.num_outputs) == (True, 0, 1)


@pytest.mark.parametrize(
    ("source", "words"),
    [(lambda x: x, "16 values differ"), (lambda x: (x, x), "returns 2 arrays"), (lambda x: x[9], "IndexError")],
)
def test_a_callable_that_disagrees_or_raises(tmp_path, source, words):
    ok, report = verify_outputs(source, models.save(chain("Neg"), tmp_path / "model.onnx"), {"x": np.ones((2, 8))})
    assert not ok
    assert words in report.error_message


@needs_torch
def test_a_module_runs_in_eval_mode_and_is_left_as_it_was(tmp_path):
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Dropout())
    model = chain("MatMul w", w=module[0].weight.detach().numpy().T)
    ok, report = verify_outputs(module, models.save(model, tmp_path / "model.onnx"))
    assert ok, report.error_message
    assert all(each.training for each in module.modules())
