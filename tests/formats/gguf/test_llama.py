"""Files from the real llama-quantize, and libggml as the reference."""

import os
import shutil
import struct
import subprocess

import numpy as np
import pytest

from tests.support import gguf_models as g
from validator.cli.ggml import self_test
from validator.formats.gguf.blocks import packing
from validator.formats.gguf.evidence import plan
from validator.formats.gguf.file.types import by_code
from validator.formats.gguf.reference import libggml
from validator.system import children
from validator.system.errors import UsageError

pytestmark = g.needs_llama
WRONG = {("weight_mismatch", g.UP)}
EXPERTS = "blk.0.ffn_up_exps.weight"


def importance(seed, shape=256):
    """Skewed over five orders of magnitude, as that of a trained model is."""
    return np.exp(np.random.default_rng(seed).standard_normal(shape) * 2.5)


@pytest.fixture
def source(tmp_path):
    return g.write(tmp_path / "source.gguf", g.weights())


@pytest.fixture
def imatrix(tmp_path):
    return g.write_imatrix(tmp_path / "imatrix.gguf", {g.UP: importance(1), g.GATE: importance(2)})


def quantize(source, preset, *flags):
    return g.llama_quantize(source, source.with_name("q.gguf"), preset, *flags)


def reproduced(report):
    blocks = g.facts(report)["blocks"]
    return (report.status, g.said(report), blocks["compared"], blocks["differing"]) == (
        "success",
        set(),
        blocks["total"],
        0,
    )


@pytest.mark.parametrize("with_imatrix", [False, True])
@pytest.mark.parametrize("kind", ["q4_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "iq3_s"])
def test_sound_passes_and_damage_fails_with_or_without_libggml(source, imatrix, kind, with_imatrix):
    path = quantize(source, "Q4_K_M", "--tensor-type", f"ffn={kind}", *(("--imatrix", imatrix) if with_imatrix else ()))
    native = {"libggml": g.LIBGGML, "imatrix": imatrix if with_imatrix else None}
    assert g.said(g.check(path, source)) == set()
    assert reproduced(g.check(path, source, **native))
    blocks = g.blocks(path, g.UP)
    for damage in (0, blocks[6].copy()):
        blocks[5] = damage
        assert g.said(g.check(path, source)) == g.said(g.check(path, source, **native)) == WRONG


def test_a_type_that_requires_an_importance_matrix_is_not_encoded_without(source, imatrix):
    path = quantize(source, "Q4_K_M", "--tensor-type", "ffn=iq2_xxs", "--imatrix", imatrix)
    report = g.check(path, source, libggml=g.LIBGGML)
    assert (report.status, g.said(report)) == ("success", set())
    assert "IQ2_XXS" in g.message(report, "gguf_reference_partial")
    g.blocks(path, g.UP)[:] = g.blocks(path, g.GATE)
    assert g.said(g.check(path, source)) == WRONG


@pytest.mark.parametrize(("kind", "byte"), [("q2_k", 30), ("q4_k", 40), ("q6_k", 7), ("iq4_xs", 30)])
def test_one_flipped_bit_needs_no_encoder(source, kind, byte):
    path = quantize(source, "Q4_K_M", "--tensor-type", f"ffn={kind}")
    g.blocks(path, g.UP)[3, byte] ^= 1
    assert g.said(g.check(path, source)) == WRONG


def test_a_group_that_lost_its_scale(source):
    path = quantize(source, "Q2_K", "--pure")
    g.blocks(path, g.UP)[3, 4] = 0
    assert g.said(g.check(path, source)) == WRONG


def test_libggml_sees_a_wrong_scale_in_a_grid_type(source):
    path = quantize(source, "Q4_K_M", "--tensor-type", "ffn=iq3_s")
    g.blocks(path, g.UP)[3, :2].view(np.float16)[:] *= 1.5
    assert g.said(g.check(path, source, libggml=g.LIBGGML)) == WRONG


def test_another_checkpoint(tmp_path, source):
    noise = g.weights(seed=9)
    moved = {name: v + noise[name] * np.float32(0.05) if v.ndim > 1 else v for name, v in g.weights().items()}
    path = quantize(g.write(tmp_path / "moved.gguf", moved), "Q4_K_M")
    assert g.said(g.check(path, source)) >= WRONG


@pytest.mark.parametrize(
    ("kind", "width", "scale"), [("BF16", 256, 1), ("F32", 96, 1), ("F32", 40, 1), ("F32", 256, 2e-3)]
)
def test_other_sources_fallback_types_and_tiny_weights(tmp_path, kind, width, scale):
    tensors = {name: values * np.float32(scale) for name, values in g.weights(width=width).items()}
    source = g.write(tmp_path / "source.gguf", tensors, kind)
    if width == 40:  # falls back to F16
        source = g.write(source, {**g.weights(), g.UP: tensors[g.UP]}, kind)
    path = quantize(source, "Q4_K_M")
    assert g.said(g.check(path, source)) == set()
    assert reproduced(g.check(path, source, libggml=g.LIBGGML))


def test_requantizing_and_splitting(tmp_path, source):
    first = g.llama_quantize(source, tmp_path / "q6.gguf", "Q6_K")
    whole = quantize(first, "Q3_K_M", "--allow-requantize")
    split = [g.LLAMA / "bin" / "llama-gguf-split", "--split-max-tensors", "2", "--no-tensor-first-split"]
    subprocess.run([*split, whole, tmp_path / "part"], check=True, capture_output=True)
    assert reproduced(g.check(min(tmp_path.glob("part-*")), first, libggml=g.LIBGGML, overrides=g.REQUANTIZING))


def test_each_expert_has_its_own_importance(tmp_path):
    source = g.write(tmp_path / "source.gguf", {EXPERTS: g.weights()[g.UP].reshape(4, 8, 256)})
    imatrix = g.write_imatrix(tmp_path / "imatrix.gguf", {EXPERTS: importance(0, (4, 256))})
    g.blocks(imatrix, f"{EXPERTS}.counts")[2] = 0
    path = quantize(source, "Q4_K_M", "--imatrix", imatrix)
    assert reproduced(g.check(path, source, libggml=g.LIBGGML, imatrix=imatrix))


def test_the_older_importance_format(tmp_path, source):
    imatrix = tmp_path / "imatrix.dat"
    entry = struct.pack("<i", len(g.UP)) + g.UP.encode() + struct.pack("<ii256f", 3, 256, *importance(0))
    imatrix.write_bytes(struct.pack("<i", 1) + entry)
    path = quantize(source, "Q4_K_M", "--imatrix", imatrix)
    assert reproduced(g.check(path, source, libggml=g.LIBGGML, imatrix=imatrix))
    imatrix.write_bytes(imatrix.read_bytes()[:-1])
    with pytest.raises(UsageError, match="importance matrix"):
        g.check(path, source, imatrix=imatrix)


def test_an_importance_matrix_that_is_absent_or_another_fails_nothing(tmp_path, source, imatrix):
    path = quantize(source, "Q4_K_M", "--imatrix", imatrix)
    other = g.write_imatrix(tmp_path / "other.gguf", {g.UP: importance(7), g.GATE: importance(8)})
    for given in (None, other):
        report = g.check(path, source, libggml=g.LIBGGML, imatrix=given)
        assert (report.status, g.said(report)) == ("success", set())
        assert g.facts(report)["blocks"]["differing"] == 64


def test_columns_without_importance_are_no_error(tmp_path):
    source = g.write(tmp_path / "source.gguf", {g.UP: g.weights(width=512)[g.UP]})
    imatrix = g.write_imatrix(tmp_path / "imatrix.gguf", {g.UP: np.arange(512) // 256})
    path = quantize(source, "Q6_K", "--imatrix", imatrix)
    assert g.said(g.check(path, source)) == {("weight_unexplained", g.UP), ("weights_unverified", g.UP)}
    assert g.check(path, source, libggml=g.LIBGGML, imatrix=imatrix).status == "success"


def test_sampled_rows_are_counted_and_damage_between_them_is_found(source, monkeypatch):
    path = quantize(source, "Q4_K_M", "--pure")
    monkeypatch.setattr(plan, "ENCODING_BUDGET", 2**14)
    assert "16 of 128 (12.5%) rows" in g.message(g.check(path, source, libggml=g.LIBGGML), "gguf_reference_partial")
    g.blocks(path, g.UP)[3] = 0
    report = g.check(path, source, libggml=g.LIBGGML)
    assert g.said(report) == WRONG
    assert g.facts(report)["differing_tensors"][0]["worst_block"]["reference"]


def test_q1_0_which_the_package_cannot_decode(source):
    path = quantize(source, "Q4_K_M", "--tensor-type", "ffn_up=q1_0")
    assert g.facts(g.check(path, source))["verified_fraction"] == 1
    assert reproduced(g.check(path, source, libggml=g.LIBGGML))
    g.blocks(path, g.UP)[3, 5] ^= 0xFF
    assert g.said(g.check(path, source)) == WRONG


def test_self_test_passes_and_shows_a_mismatch(capsys, monkeypatch):
    assert self_test(g.LIBGGML, quick=True)
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    assert (rows["Q8_0"], rows["IQ2_XS"][-2:]) == (["ok"] * 3, ["skipped", "ok"])
    monkeypatch.setattr(packing, "IQ4_LEVELS", (-126, *packing.IQ4_LEVELS[1:]))
    monkeypatch.setattr("validator.kernels.library.in_use", lambda: None)
    assert not self_test(g.LIBGGML, quick=True)
    assert "IQ4_NL random blocks: " in capsys.readouterr().out


def test_an_abort_in_the_library_is_an_exception_here():
    with libggml.Libggml(g.LIBGGML) as library:
        for _ in range(2):
            with pytest.raises(libggml.LibraryError, match=r"crashed.*imatrix"):
                library.encode(by_code(g.Type.IQ2_XXS), np.ones((1, 256), np.float32))


def test_a_file_that_is_no_library_is_a_wrong_call(tmp_path):
    path, source = g.pair(tmp_path)
    with pytest.raises(UsageError, match="libggml-base"):
        g.check(path, source, libggml=source)


@pytest.mark.skipif(shutil.which("cc") is None or os.name == "nt", reason="there is no C compiler")
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('fputs(getenv("GITHUB_TOKEN") ? "token" : "no token", stderr); abort();', "crashed (SIGABRT): no token"),
        ("pause();", "no answer"),
    ],
)
def test_a_crash_or_hang_is_reported_and_python_carries_on(tmp_path, source, monkeypatch, body, words):
    code = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "unistd"))
    code += f"__attribute__((constructor)) static void start(void) {{ {body} }}"
    library = tmp_path / "libggml-base.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=code.encode(), check=True)
    monkeypatch.setenv("GITHUB_TOKEN", "secret")
    if "pause" in body:
        monkeypatch.setattr(children, "START_SECONDS", 0.2)
    report = g.check(quantize(source, "Q4_K_M"), source, libggml=library)
    assert (report.status, g.said(report)) == ("partial", {("gguf_libggml_failed", library.name)})
    assert words in g.message(report, "gguf_libggml_failed")
    assert g.facts(report)["verified_fraction"] == 1
