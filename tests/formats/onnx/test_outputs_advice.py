"""`--advise`: following the advice with the real quantizer gives what it promised."""

import numpy as np
import pytest

from tests.support import models
from tests.support.running import chain, message, outputs

QDQ = {"activation_type": "QUInt8", "reduce_range": True}
QUANTIZERS = {
    "qdq": lambda model, **more: models.static(model, **QDQ, **more),
    "qdq matmul only": lambda model, **more: models.static(model, op_types_to_quantize=["MatMul"], **QDQ, **more),
    "qoperator": lambda model, **more: models.static(model, quant_format="QOperator", **QDQ, **more),
    "dynamic": lambda model, **more: models.dynamic(model, reduce_range=True, **more),
}


def with_outlier(model, name):
    """One large weight, which makes the scale of its tensor coarse for all the others."""

    def change(weight):
        weight.flat[0] = 20 * np.abs(weight).max()
        return weight

    return models.edit(model, name, change)


def follow(folder, quantize, source, count):
    """The rows of the advice, and the facts after quantizing again without the first `count` nodes."""
    rows = outputs(folder, quantize(source), source, advise=True).facts["nodes_to_exclude"]
    nodes = [row["node"] for row in rows[:count]]
    return rows, outputs(folder, quantize(source, nodes_to_exclude=nodes), source).facts


@pytest.mark.parametrize("name", QUANTIZERS)
def test_the_costly_node_comes_first_and_the_forecast_holds(tmp_path, name):
    source = with_outlier(models.transformer(), "up.weight")
    rows, after = follow(tmp_path, QUANTIZERS[name], source, count=3)
    forecast = rows[:3][-1]
    assert rows[0]["node"] == "/up/MatMul"
    assert after["sqnr_db"] == pytest.approx(forecast["sqnr_db"], abs=1.5)
    assert after["cosine"] == pytest.approx(forecast["cosine"], abs=0.005)
    assert (tmp_path / "q/model.onnx").stat().st_size == pytest.approx(forecast["size_bytes"], rel=0.1)


def test_a_convolution_whose_relu_became_a_range(tmp_path):
    rows, after = follow(tmp_path, QUANTIZERS["qdq"], with_outlier(models.cnn(), "conv2.weight"), count=1)
    assert rows[0]["node"] == "/conv2/Conv"
    assert after["sqnr_db"] == pytest.approx(rows[0]["sqnr_db"], abs=1.5)


def test_weight_only_quantization(tmp_path):
    rows, after = follow(tmp_path, models.nbits, models.mlp(), count=2)
    assert after["sqnr_db"] == pytest.approx(rows[1]["sqnr_db"], abs=0.05)
    assert (rows[-1]["cosine"], len(rows)) == (1, 3)


def test_the_note_has_the_name_that_the_dynamic_quantizer_gives_a_gemm(tmp_path):
    source = with_outlier(models.cnn(), "fc.weight")
    result = outputs(tmp_path, models.dynamic(source, weight_type="QUInt8"), source, advise=True)
    assert 'nodes_to_exclude=["/fc/Gemm", "/fc/Gemm_MatMul"' in message(result, "nodes_to_exclude_advised")


def test_without_time_the_list_is_rough_and_says_so(tmp_path):
    source = with_outlier(models.transformer(), "up.weight")
    result = outputs(tmp_path, QUANTIZERS["dynamic"](source), source, advise=True, advise_seconds=1e-9)
    assert "--advise-seconds" in message(result, "nodes_to_exclude_advised")
    assert len(result.facts["nodes_to_exclude"]) <= 1


@pytest.mark.parametrize("pair", [lambda: (models.float16(models.mlp()), models.mlp()), lambda: (chain("Neg"),) * 2])
def test_where_no_exclusion_helps_none_is_advised(tmp_path, pair):
    result = outputs(tmp_path, *pair(), advise=True)
    assert result.facts["nodes_to_exclude"] == []
    assert "no named node" in message(result, "nodes_to_exclude_advised")


def test_a_fault_that_no_exclusion_fixes_is_not_promised_away(tmp_path):
    broken = models.edit(models.nbits(models.mlp(), bits=8), "dense3.bias", lambda bias: bias + 1)
    assert outputs(tmp_path, broken, models.mlp(), advise=True).facts["nodes_to_exclude"] == []
