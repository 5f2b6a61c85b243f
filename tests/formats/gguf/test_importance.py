"""What an importance matrix did to a file, and names that promise more than a model's width allows."""

import gguf
import numpy as np
import pytest

from tests.support import gguf_models as g
from tests.support.tools import needs_llama

pytestmark = needs_llama
IMPORTANCE = np.random.default_rng(0).lognormal(0, 2, 256)


def quantized(folder, preset, covered):
    source = g.write(folder / "source.gguf", g.weights())
    imatrix = g.write_imatrix(folder / "imatrix.gguf", dict.fromkeys(covered, IMPORTANCE))
    return g.llama_quantize(source, folder / "q.gguf", preset, "--imatrix", imatrix), source, imatrix


@pytest.mark.parametrize("preset", ["Q4_0", "Q5_1", "Q4_K_M", "Q5_K_S", "Q6_K"])
def test_a_matrix_for_other_tensors_is_named_and_one_that_fits_is_not(tmp_path, preset):
    model, source, _ = quantized(tmp_path, preset, ["blk.0.other.weight"])
    assert g.said(g.check(model, source)) == {("gguf_imatrix_unused", model.as_posix())}
    model, source, _ = quantized(tmp_path, preset, [g.UP])
    report = g.check(model, source)
    assert g.said(report) == set()
    assert g.facts(report, "fuzzy")["scheme"].endswith(", imatrix")


def test_the_weighted_sqnr_is_that_of_the_columns_that_count(tmp_path):
    model, source, imatrix = quantized(tmp_path, "Q4_K_S", [g.UP])
    plain = g.llama_quantize(source, tmp_path / "plain.gguf", "Q4_K_S")
    ours, theirs = (g.facts(g.check(path, source, imatrix=imatrix)) for path in (model, plain))
    weight = g.weights()[g.UP]
    error = gguf.dequantize(g.blocks(model, g.UP), g.Type.Q4_K).reshape(weight.shape) - weight
    expected = 10 * np.log10(np.sum(IMPORTANCE * weight**2) / np.sum(IMPORTANCE * error**2))
    assert ours["weighted_sqnr_db"] == pytest.approx(expected, abs=0.011)
    assert ours["weighted_sqnr_db"] > theirs["weighted_sqnr_db"] + 1
    assert ours["sqnr_db"] < theirs["sqnr_db"]


@pytest.mark.parametrize(
    ("preset", "width", "warns"), [("Q4_K_M", 96, True), ("Q4_K_M", 256, False), ("Q4_0", 96, False)]
)
def test_a_name_that_most_tensors_fell_back_from_is_a_warning(tmp_path, preset, width, warns):
    source = g.write(tmp_path / "source.gguf", g.weights(width=width), keys={"llama.embedding_length": width})
    model = g.llama_quantize(source, tmp_path / f"m-{preset}.gguf", preset)
    assert g.said(g.check(model, source)) == ({("gguf_type_fell_back", model.as_posix())} if warns else set())
