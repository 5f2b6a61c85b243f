"""An architecture whose converter is not known is never `success`, never a false alarm, and no free pass."""

import numpy as np
import pytest

from tests.support.conversions import check, errors, verified, warnings
from tests.support.conversions import write_checkpoint as write_weights
from tests.support.fingerprints import values_for
from tests.support.gguf_models import write

WIDTH = 128
UP = "blk.0.ffn_up.weight"
EMBEDDING = "token_embd.weight"
NORM = "output_norm.weight"
SOURCES = {
    EMBEDDING: ("model.embed_tokens.weight", (48, WIDTH)),
    NORM: ("model.norm.weight", (WIDTH,)),
    UP: ("model.layers.0.mlp.up_proj.weight", (WIDTH, WIDTH)),
    "blk.0.ffn_gate.weight": ("model.layers.0.mlp.gate_proj.weight", (WIDTH, WIDTH)),
}
SOUND = {name: values_for(*source) for name, source in SOURCES.items()}
ORDER = np.random.default_rng(0).permutation(WIDTH)
NOISE = values_for("another model", (WIDTH, WIDTH))
ONES = np.ones(WIDTH, np.float32)


def checked(tmp_path, changes, kind="F32", sources=None):
    write_weights(tmp_path, {SOURCES[name][0]: values for name, values in (SOUND | (sources or {})).items()})
    (tmp_path / "config.json").write_text('{"model_type": "future"}')
    model = tmp_path / "model.gguf"
    tensors = {name: np.ascontiguousarray(each) for name, each in (SOUND | changes).items() if each is not None}
    write(model, tensors, kind=kind, architecture="future")
    return check(model, tmp_path, only=["weights"])


def test_a_plain_copy_is_verified_and_still_partial(tmp_path):
    report = checked(tmp_path, {})
    assert (errors(report), warnings(report)) == (set(), {"architecture_unknown"})
    assert (verified(report), report.incomplete) == (1, True)


def test_a_name_that_no_table_has_is_matched_by_value(tmp_path):
    report = checked(tmp_path, {UP: None, "blk.0.new.weight": SOUND[UP]})
    assert (errors(report), verified(report)) == (set(), 1)


@pytest.mark.parametrize(
    "changes",
    [
        {UP: SOUND[UP][ORDER]},
        {UP: SOUND[UP][:, ORDER]},
        {UP: SOUND[UP].T},
        {UP: SOUND[UP][[1, 0, *range(2, WIDTH)]]},
        {UP: SOUND[UP] * np.float32(0.7)},
        {UP: SOUND[UP][ORDER] * np.linspace(-3, 2, WIDTH, dtype=np.float32)[:, None]},
        {UP: np.sign(SOUND[UP])},
        {UP: SOUND["blk.0.ffn_gate.weight"], "blk.0.ffn_gate.weight": SOUND[UP]},
        {EMBEDDING: SOUND[EMBEDDING] * 12},
        {NORM: SOUND[NORM] + 0.2},
        {UP: SOUND[UP] @ np.linalg.qr(NOISE)[0], NORM: ONES},
    ],
    ids=[
        "rows",
        "columns",
        "transposed",
        "two rows",
        "factor",
        "scaled",
        "signs",
        "roles",
        "multiplier",
        "offset",
        "rotated",
    ],
)
@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_what_some_converter_might_do_is_unverified_and_no_error(tmp_path, changes, kind):
    report = checked(tmp_path, changes, kind)
    assert (errors(report), report.incomplete) == (set(), True)
    assert verified(report) < 1


@pytest.mark.parametrize(
    ("name", "values", "rule"),
    [
        (UP, np.where(np.arange(WIDTH**2).reshape(WIDTH, -1) == 5, 3, SOUND[UP]), "tensor_changed"),
        (UP, NOISE, "weight_mismatch"),
        (EMBEDDING, SOUND[EMBEDDING][::-1], "weight_mismatch"),
        (EMBEDDING, np.roll(SOUND[EMBEDDING], 1, 0), "weight_mismatch"),
        (EMBEDDING, None, "tensor_missing"),
    ],
)
def test_what_no_converter_does_is_an_error(tmp_path, name, values, rule):
    assert errors(checked(tmp_path, {name: values})) == {(rule, name)}


@pytest.mark.parametrize(
    ("source", "stored"),
    [(ONES, ONES), (SOUND[NORM], np.append(SOUND[NORM][:-1], ONES[0])), (SOUND[NORM], None)],
    ids=["all 1 in the source too", "one gain of 1", "no norm"],
)
def test_only_gains_that_became_one_hint_at_a_rotation(tmp_path, source, stored):
    assert ("weight_mismatch", UP) in errors(checked(tmp_path, {UP: NOISE, NORM: stored}, sources={NORM: source}))


@pytest.mark.parametrize(("rows", "is_error"), [(7, False), (8, True)])
def test_a_matrix_of_a_few_rows_is_not_held_to_be_foreign(tmp_path, rows, is_error):
    source = np.eye(rows, WIDTH, dtype=np.float32)
    stored = np.sign(NOISE[:rows] + np.float32(0.001))
    assert bool(errors(checked(tmp_path, {UP: stored}, sources={UP: source}))) == is_error


def test_rows_may_come_from_any_part_of_a_large_matrix(tmp_path):
    source = np.random.default_rng(0).normal(size=(2049, WIDTH)).astype(np.float32)
    assert errors(checked(tmp_path, {UP: source[np.arange(1, 2050) % 2048]}, sources={UP: source})) == set()


@pytest.mark.parametrize(("moved", "is_error"), [(24, False), (30, True)])
def test_half_of_the_embeddings_rows_must_be_in_place(tmp_path, moved, is_error):
    source = np.where(np.arange(WIDTH) == 0, 0, SOUND[EMBEDDING])
    stored = np.concatenate([np.roll(source[:moved], 1, 0), source[moved:]])
    found = errors(checked(tmp_path, {EMBEDDING: stored}, sources={EMBEDDING: source}))
    assert (("weight_mismatch", EMBEDDING) in found) == is_error


def test_rows_of_zeros_do_not_tell_whether_an_embedding_is_in_order(tmp_path):
    source = np.where(np.arange(48)[:, None] < 36, 0, SOUND[EMBEDDING])
    assert ("weight_mismatch", EMBEDDING) not in errors(checked(tmp_path, {}, sources={EMBEDDING: source}))
