"""Files whose codes are not the nearest: from a quantizer that tunes them, or from another checkpoint."""

from contextlib import closing

import gguf
import numpy as np
import pytest

from tests.support import gguf_models as g
from validator.formats.gguf.blocks.layouts import LAYOUTS
from validator.formats.gguf.blocks.views import as_encoded
from validator.registry import open_model

LAYERS = (g.GATE, g.UP, g.OUTPUT)
WRONG = {("weight_mismatch", g.UP)}


def q8_0(values, choose_codes, scale_factor=1.0):
    """Encode with llama.cpp's scales, or others, and codes that `choose_codes` picks from the weights in steps."""
    scales = (np.abs(values).reshape(-1, 32).max(axis=1, keepdims=True) / 127 * scale_factor).astype(np.float16)
    steps = (values.reshape(-1, 32) / scales).reshape(values.shape)
    codes = choose_codes(steps).clip(-127, 127).astype(np.int8).reshape(-1, 32)
    return np.hstack([scales.view(np.uint8), codes.view(np.uint8)]).reshape(len(values), -1), "Q8_0"


def up_or_down(steps):
    """As AdaRound: either neighbour."""
    return np.rint(steps + np.random.default_rng(0).uniform(-0.45, 0.45, steps.shape))


def compensated(steps):
    """As GPTQ: the first column is rounded plainly, and the others absorb errors."""
    moved = steps + np.random.default_rng(0).normal(0, 0.4, steps.shape)
    moved[:, 0] = steps[:, 0]
    return np.rint(moved)


def check(tmp_path, changed, keys=None, kind="Q8_0"):
    path = g.write(tmp_path / "q.gguf", {**g.weights(), **changed}, kind, keys)
    return g.check(path, g.write(tmp_path / "source.gguf", g.weights()))


def tuned(choose_codes, names=LAYERS, **options):
    return {name: q8_0(g.weights()[name], choose_codes, **options) for name in names}


@pytest.mark.parametrize("names", [LAYERS, (*LAYERS, g.EMBEDDING)], ids=["layers", "all"])
@pytest.mark.parametrize("choose_codes", [up_or_down, compensated])
def test_a_file_that_is_tuned_throughout_passes(tmp_path, choose_codes, names):
    report = check(tmp_path, tuned(choose_codes, names))
    assert (report.status, g.said(report)) == ("success", set())
    assert g.facts(report)["blocks"]["bad"] == 0


def test_light_tuning_that_seldom_breaks_the_order_of_4_bit_codes_passes(tmp_path):
    def nudged(values):
        blocks = values.reshape(-1, 32)
        peaks = np.abs(blocks).max(axis=1, keepdims=True)
        nudges = np.random.default_rng(0).uniform(-0.05, 0.05, blocks.shape) * peaks / 8
        return np.where(np.abs(blocks) > 0.9 * peaks, blocks, blocks + nudges).astype(np.float32).reshape(values.shape)

    report = check(tmp_path, {name: nudged(g.weights()[name]) for name in LAYERS}, kind="Q4_0")
    assert (report.status, g.said(report)) == ("success", set())


def test_scales_may_be_tuned_too(tmp_path):
    report = check(tmp_path, tuned(up_or_down, scale_factor=1.03))
    assert (report.status, g.said(report)) == ("success", set())


@pytest.mark.parametrize("choose_codes", [up_or_down, compensated])
def test_one_such_tensor_among_plainly_rounded_ones_is_damage(tmp_path, choose_codes):
    assert g.said(check(tmp_path, tuned(choose_codes, [g.UP]))) == WRONG


def test_a_file_that_llama_quantize_signed_is_not_tuned(tmp_path):
    report = check(tmp_path, tuned(compensated), {"quantize.imatrix.file": "imatrix.gguf"})
    assert g.said(report) == {("weight_mismatch", name) for name in LAYERS}


@pytest.mark.parametrize("choose_codes", [up_or_down, compensated])
def test_damage_in_a_tuned_file_is_still_found(tmp_path, choose_codes):
    tensors = tuned(choose_codes)
    tensors[g.UP][0][3, 34:68] = 0
    assert g.said(check(tmp_path, tensors)) == WRONG
    tensors[g.UP] = tensors[g.GATE]
    report = check(tmp_path, tensors)
    assert g.said(report) == WRONG
    assert f"those of {g.GATE}" in g.message(report, "weight_mismatch")


def drifted(share, names):
    return {name: g.weights()[name] + g.weights(seed=9)[name] * np.float32(share) for name in names}


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("names", [LAYERS, (*LAYERS, g.EMBEDDING)], ids=["layers", "all"])
def test_a_fine_tuned_checkpoint_is_no_tuned_rounding(tmp_path, kind, names):
    assert g.said(check(tmp_path, drifted(0.12, names), kind=kind)) == {("weight_mismatch", name) for name in names}


def test_a_slight_drift_that_reaches_the_embedding_is_unverified(tmp_path):
    report = check(tmp_path, drifted(0.02, (*LAYERS, g.EMBEDDING)), kind="Q4_0")
    assert report.status == "partial"
    assert {rule for rule, _ in g.said(report)} == {"weight_unexplained", "weights_unverified"}


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "MXFP4"])
def test_swapped_nibbles_are_named(tmp_path, kind):
    path, source = g.pair(tmp_path, kind)
    codes = g.blocks(path, g.UP)[:, -16:]
    codes[:] = codes << 4 | codes >> 4
    assert "Cause: nibbles swapped" in g.message(g.check(path, source), "weight_mismatch")


def test_a_transposed_matrix_is_named(tmp_path):
    square = g.weights(rows=256)[g.UP]
    path = g.write(tmp_path / "q.gguf", {g.UP: square.T.copy()}, "Q8_0")
    report = g.check(path, g.write(tmp_path / "source.gguf", {g.UP: square}))
    assert "Cause: transposed" in g.message(report, "weight_mismatch")


@pytest.mark.parametrize("kind", [name for name, layout in LAYOUTS.items() if layout.unpack and name != "Q1_0"])
def test_the_view_as_codes_and_scales_decodes_as_the_package_does(tmp_path, kind):
    blocks = np.random.default_rng(0).integers(0, 256, (64, gguf.GGML_QUANT_SIZES[g.Type[kind]][1]), np.uint8)
    for offset in LAYOUTS[kind].float16_fields:
        blocks[:, offset : offset + 2].view(np.float16)[:] = np.linspace(0, 1, 64)[:, None]
    if kind == "MXFP4":
        blocks[:, 0] = 120
    theirs = gguf.dequantize(blocks, g.Type[kind])
    with closing(open_model(g.write(tmp_path / "q.gguf", {g.UP: (blocks, kind)}))) as model:
        ours = as_encoded(model.tensors[g.UP]).values().array()
    np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())
