"""The `weights` step on types that the gguf package encodes."""

import tracemalloc

import gguf
import numpy as np
import pytest

from tests.support import gguf_models as g
from validator.formats.gguf.evidence.plan import CHUNK_VALUES

pytestmark = pytest.mark.filterwarnings("error")
ROUNDED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"]
WRONG = {("weight_mismatch", g.UP)}


def passes(report):
    return (report.status, g.said(report), g.facts(report)["verified_fraction"]) == ("success", set(), 1)


def against(tmp_path, tensors, source_tensors, kind="Q8_0", source_kind="F16"):
    source = g.write(tmp_path / "source.gguf", source_tensors, source_kind)
    return g.check(g.write(tmp_path / "q.gguf", tensors, kind), source)


def rounded(tensors, kind):
    stored = g.Type[kind]
    return {name: gguf.dequantize(gguf.quantize(v, stored), stored) if v.ndim > 1 else v for name, v in tensors.items()}


def precise(scale=0.02):
    rng = np.random.default_rng(1)
    return {name: (rng.standard_normal((64, 256)) * scale).astype(np.float32) for name in (g.UP, g.GATE)}


@pytest.mark.parametrize("kind", ROUNDED)
def test_sound_is_exact_and_any_flipped_bit_is_caught(tmp_path, kind):
    path, source = g.pair(tmp_path, kind)
    report = g.check(path, source)
    assert passes(report)
    assert (g.facts(report)["exactly_rounded"], g.facts(report)["blocks"]["differing"]) == (4, 0)
    blocks = g.blocks(path, g.UP)
    for byte in (0, -1):  # the lowest bit of the scale, and of a code
        blocks[77, byte] ^= 1
        report = g.check(path, source)
        assert g.said(report) == WRONG
        (row,) = g.facts(report)["differing_tensors"]
        assert (row["bad"], row["bad_share"], row["differing_bits"]) == (1, 1 / 256, 1)
        assert (row["worst_block"]["index"], row["worst_block"]["stored"]) == (77, blocks[77].tobytes().hex())
        blocks[77, byte] ^= 1
        assert row["worst_block"]["reference"] == blocks[77].tobytes().hex()


def test_a_tie_may_go_either_way(tmp_path):
    tensors = g.weights()
    tensors[g.UP][0, :32] = [-1, 2.5 / 8, *[0] * 30]
    path, source = g.write(tmp_path / "q.gguf", tensors, "Q4_0"), g.write(tmp_path / "source.gguf", tensors)
    g.blocks(path, g.UP)[0, 3] -= 1
    report = g.check(path, source)
    assert passes(report)
    assert g.message(report, "gguf_blocks_differ").startswith("in the sound tensors, 1 of 1,024")


@pytest.mark.parametrize("source_kind", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("kind", [*ROUNDED, "F16", "BF16"])
def test_both_files_may_be_converted_from_one_checkpoint(tmp_path, kind, source_kind):
    """As convert_hf_to_gguf writes them: the encoder saw more digits than the source keeps."""
    if kind != source_kind:
        for checkpoint in (precise(), rounded(precise(), "BF16"), rounded(precise(1e-5), "BF16")):
            report = against(tmp_path, checkpoint, checkpoint, kind, source_kind)
            assert {rule for rule, _ in g.said(report)} <= {"weight_ruined"}
            assert report.status == "success"


@pytest.mark.parametrize("kind", ["Q5_0", "MXFP4"])
def test_a_source_with_fewer_digits_may_reproduce_all_but_a_few_blocks(tmp_path, kind):
    values = np.random.default_rng(0).standard_t(6, (1024, 512)) * 0.02
    values[:30] *= np.logspace(-4, -1, 30)[:, None]
    tensors = {g.UP: values.astype(np.float32)}
    report = against(tmp_path, tensors, tensors, kind)
    assert passes(report)
    assert 0 < g.facts(report)["blocks"]["differing_share"] < 0.1


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_a_flipped_bit_in_a_conversion(tmp_path, kind):
    path, source = g.write(tmp_path / "q.gguf", precise(), kind), g.write(tmp_path / "source.gguf", precise(), "F32")
    g.blocks(path, g.UP)[100, 0] ^= 1
    assert g.said(g.check(path, source)) == WRONG


def test_requantizing(tmp_path):
    source = g.write(tmp_path / "source.gguf", g.weights(), "Q8_0")
    requantized = g.write(tmp_path / "q.gguf", rounded(g.weights(), "Q8_0"), "Q4_0")
    assert passes(g.check(requantized, source, overrides=g.REQUANTIZING))
    assert not g.check(g.write(tmp_path / "q.gguf", g.weights(seed=1), "Q4_0"), source).ok


def test_experts_long_rows_and_empty_tensors(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {g.UP: (3, 5, 64), g.GATE: (2, CHUNK_VALUES + 64), g.OUTPUT: (0, 32)}
    tensors = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
    assert passes(against(tmp_path, tensors, tensors, source_kind="F32"))
    swapped = {**tensors, g.UP: tensors[g.UP][[0, 2, 1]]}
    assert g.said(against(tmp_path, swapped, tensors, source_kind="F32")) == WRONG


def test_missing_added_and_reshaped_tensors(tmp_path):
    tensors = g.weights()
    tensors["extra"], tensors[g.UP] = tensors.pop(g.OUTPUT), tensors[g.UP].reshape(64, 128)
    assert g.said(against(tmp_path, tensors, g.weights())) == {
        ("tensor_missing", g.OUTPUT),
        ("gguf_tensor_added", "extra"),
        *WRONG,
    }


def test_a_tied_embedding_may_be_stored_once_or_twice(tmp_path):
    once = {name: values for name, values in g.weights().items() if name != g.OUTPUT}
    twice = {**once, g.OUTPUT: once[g.EMBEDDING]}
    assert passes(against(tmp_path, once, twice))
    assert passes(against(tmp_path, twice, once))
    assert g.said(against(tmp_path, g.weights(), once)) == {("weight_mismatch", g.OUTPUT)}


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_ternary_types_ruin_all_but_ternary_weights(tmp_path, kind):
    tensors = {g.UP: g.weights()[g.UP], g.GATE: np.sign(g.weights()[g.GATE].round(2)) / 32}
    report = against(tmp_path, tensors, tensors, kind)
    assert (report.status, g.said(report)) == ("success", {("weight_ruined", g.UP)})


def test_tuned_rounding_passes_unless_the_other_tensors_show_none(tmp_path):
    source = g.write(tmp_path / "source.gguf", g.weights())
    noise = np.random.default_rng(5).uniform(-0.45, 0.45, (256, 32))

    def tuned(values):
        values = values.reshape(-1, 32)
        step = np.take_along_axis(values, np.abs(values).argmax(axis=1)[:, None], 1) / -8
        moved = np.where(np.abs(values / step) > 7, values, values + noise * step)
        return moved.astype(np.float32).reshape(32, 256)

    tensors = {name: tuned(values) if values.ndim > 1 else values for name, values in g.weights().items()}
    report = g.check(g.write(tmp_path / "q.gguf", tensors, "Q4_0"), source)
    assert passes(report)
    assert g.facts(report)["exactly_rounded"] == 0
    assert g.said(g.check(g.write(tmp_path / "q.gguf", {**g.weights(), g.UP: tensors[g.UP]}, "Q4_0"), source)) == WRONG


def test_scales_that_are_all_off_by_a_tenth(tmp_path):
    tensors = g.weights()
    report = against(tmp_path, {**tensors, g.UP: tensors[g.UP] * np.float32(1.125)}, tensors, "Q4_0")
    assert g.said(report) == WRONG
    assert "its scales are wrong" in g.message(report, "weight_mismatch")


@pytest.mark.parametrize("kind", ["IQ1_S", "IQ2_XS"])
def test_a_grid_type_with_its_signs_turned_or_its_scales_tripled(tmp_path, kind):
    blocks = np.random.default_rng(0).integers(0, 256, (32, gguf.GGML_QUANT_SIZES[g.Type[kind]][1]), np.uint8)
    blocks[:, :2].view(np.float16)[:] = 0.001
    source = g.write(tmp_path / "source.gguf", {g.UP: gguf.dequantize(blocks, g.Type[kind])}, "F32")
    path = g.write(tmp_path / "q.gguf", {g.UP: (blocks, kind)})
    assert passes(g.check(path, source))
    scales = g.blocks(path, g.UP)[:, :2].view(np.float16)
    scales[7] = -0.001
    assert g.said(g.check(path, source)) == WRONG
    scales[:] = 0.003
    assert g.said(g.check(path, source)) == WRONG


def test_a_source_that_is_not_finite_is_no_excuse_for_a_pass(tmp_path):
    tensors = g.weights()
    tensors[g.UP][0, 0] = np.nan
    assert g.said(against(tmp_path, g.weights(), tensors)) == {("weights_unverified", g.UP)}


def test_one_large_tensor_is_streamed(tmp_path):
    tensors = {g.UP: np.tile(g.weights(width=4096)[g.UP], (76, 1))}
    source = g.write(tmp_path / "source.gguf", tensors)
    path = g.write(tmp_path / "q.gguf", tensors, "Q4_0")
    g.blocks(path, g.UP)[-3] = 0
    tracemalloc.start()
    report = g.check(path, source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * 2**20
    assert g.said(report) == WRONG
    assert "row 2431, columns 4000 to 4031" in g.message(report, "weight_mismatch")
