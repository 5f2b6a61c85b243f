"""The twin that `--run` gives to transformers: the checkpoint, with the GGUF file's decoded weights put in."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.conversions import tensor
from tests.support.gguf_models import EMBEDDING, NORM, OUTPUT, UP, write
from validator.bridges.gguf import twin as module
from validator.registry import open_model
from validator.runners.failures import Blocked
from validator.runners.layered import Network

NAMES = {
    EMBEDDING: "model.embed_tokens.weight",
    OUTPUT: "lm_head.weight",
    NORM: "model.layers.0.post_attention_layernorm.weight",
    UP: "model.layers.0.mlp.up_proj.weight",
}
RNG = np.random.default_rng(0)
# More rows than are matched at a time.
ROWS = 300
MATRIX, NOISE, TABLE, HEAD = RNG.normal(size=(4, ROWS, 64)).astype(np.float32)
MATRIX[:, 0] = 0
ORDER = RNG.permutation(ROWS)
GAINS = np.ones(64, np.float32)


@pytest.fixture
def twin_of(tmp_path):
    with ExitStack() as files:

        def make(architecture, sources, stored):
            tensors = {NAMES[name]: tensor(NAMES[name], values) for name, values in sources.items()}
            checkpoint = SimpleNamespace(config={"model_type": "own"}, tensors=tensors)
            path = write(tmp_path / "model.gguf", stored, "Q8_0", {"tokenizer.ggml.tokens": None}, architecture)
            model = files.enter_context(closing(open_model(path)))
            return module.twin_of(Network(checkpoint.config, tensors), checkpoint, model)

        yield make


def holds(tensors, name, values):
    """Within the rounding of Q8_0."""
    return np.allclose(tensors[NAMES[name]].array(), values, atol=0.05)


def with_rows(count, values, matrix=MATRIX):
    return np.concatenate([values[:count], matrix[count:]])


def test_it_has_all_of_the_files_values_if_the_converter_is_known(twin_of):
    twin = twin_of("qwen2", {UP: MATRIX, NORM: GAINS}, {UP: MATRIX[ORDER], NORM: 2 * GAINS})
    assert (twin.doubt, twin.is_known) == (None, True)
    assert holds(twin.network.tensors, UP, MATRIX[ORDER])
    assert holds(twin.network.tensors, NORM, 2 * GAINS)


@pytest.mark.parametrize(
    ("sources", "stored", "heads"),
    [
        ({OUTPUT: HEAD}, {OUTPUT: NOISE}, {OUTPUT: NOISE}),
        ({}, {OUTPUT: NOISE}, {EMBEDDING: NOISE}),
        ({OUTPUT: TABLE}, {}, {EMBEDDING: 2 * TABLE, OUTPUT: 2 * TABLE}),
        ({OUTPUT: HEAD[:8]}, {}, {EMBEDDING: 2 * TABLE}),
    ],
    ids=["its own", "tied only in the source", "tied only in the file", "of another shape"],
)
def test_its_head_is_the_one_that_llama_cpp_multiplies_by(twin_of, sources, stored, heads):
    twin = twin_of("qwen2", {EMBEDDING: TABLE, UP: MATRIX, **sources}, {EMBEDDING: 2 * TABLE, UP: MATRIX, **stored})
    assert holds(twin.network.tensors, EMBEDDING, 2 * TABLE)
    assert twin.network.heads.keys() == {NAMES[name] for name in heads}
    assert all(holds(twin.network.heads, name, values) for name, values in heads.items())


@pytest.mark.parametrize("order", [np.arange(ROWS), ORDER], ids=["in place", "reordered"])
def test_of_an_unknown_converter_it_takes_the_rounded_matrices_in_the_sources_order(twin_of, order):
    rounded = MATRIX + 0.2 * NOISE
    twin = twin_of("future", {UP: MATRIX, NORM: GAINS}, {UP: rounded[order], NORM: GAINS + 1})
    assert (twin.doubt, twin.is_known) == (None, False)
    assert holds(twin.network.tensors, UP, rounded)
    assert holds(twin.network.tensors, NORM, GAINS)


@pytest.mark.parametrize(
    ("source", "stored", "is_followed"),
    [
        (MATRIX, with_rows(12, NOISE), True),
        (MATRIX, with_rows(18, NOISE), False),
        (with_rows(99, 0 * NOISE), with_rows(99, 0 * NOISE)[ORDER], True),
        (MATRIX, with_rows(1, MATRIX + 1.3 * NOISE)[ORDER], False),
        (with_rows(1, MATRIX[1:] + 0.1 * NOISE[1:]), with_rows(1, NOISE)[ORDER], False),
        (MATRIX.reshape(3, -1, 64), MATRIX[ORDER].reshape(3, -1, 64), False),
    ],
    ids=["4% spoilt", "6% spoilt", "rows of zeros", "a row spoilt", "one row for two", "a stack"],
)
def test_rows_that_are_not_the_sources_leave_a_doubt(twin_of, source, stored, is_followed):
    twin = twin_of("future", {UP: source}, {UP: stored})
    assert twin.doubt == (None if is_followed else f"it is not known what the converter did to {NAMES[UP]}")


@pytest.mark.parametrize(("limit", "is_followed"), [(ROWS, True), (ROWS - 1, False)])
def test_a_matrix_with_too_many_rows_is_not_put_back_in_order(twin_of, monkeypatch, limit, is_followed):
    monkeypatch.setattr(module, "MAX_REORDERED_ROWS", limit)
    assert (twin_of("future", {UP: MATRIX}, {UP: MATRIX[ORDER]}).doubt is None) == is_followed


def test_a_rounded_tensor_without_a_source_leaves_a_doubt(twin_of):
    twin = twin_of("qwen2", {UP: MATRIX}, {UP: MATRIX, NORM: GAINS, "blk.0.new.weight": NOISE})
    assert twin.doubt == "it is not known what the converter did to blk.0.new.weight"


def test_there_is_no_twin_of_a_type_that_cannot_be_decoded(twin_of):
    with pytest.raises(Blocked, match=f"{UP} is of type .*, which cannot be decoded"):
        twin_of("qwen2", {UP: MATRIX}, {UP: (np.zeros((ROWS, 80), np.uint8), "Q8_1")})
