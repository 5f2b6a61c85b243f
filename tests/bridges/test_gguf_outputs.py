"""How `--run` rules on a GGUF file and its checkpoint, with stand-ins for both runtimes that err by chosen amounts.

tests/runners/test_checkpoints.py runs the real ones.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import gguf_models
from tests.support import language_models as lm
from tests.support.running import verdict
from validator.bridges.gguf import outputs
from validator.runners.failures import Blocked, Cause, RunFailure
from validator.runners.layered import Prediction
from validator.runners.logits import Logits

TOKENS = (0,) * 8
ERROR, DOUBT = {"output_diverges": "error"}, {"output_unexplained": "warning"}
NO_TOKENIZER = "the source has no tokenizer to compare llama.cpp's token ids with"
# Rounding tips the choice of an expert at one position.
TIPPED = [1] * 7 + [500]


@dataclass
class Runtimes:
    """Each run is given by its KL divergence from the twin, in units of 4e-5 nats, or by what it raises."""

    scratch: object
    file: object = 0
    widened: object = 0
    rounded: object = 1
    source: object = 0
    caveats: list = field(default_factory=list)
    versions: dict = field(default_factory=dict)
    runs: list = field(default_factory=list)
    room: int = 0

    def logits(self, run):
        cost = getattr(self, run, 0)
        if isinstance(cost, Exception):
            raise cost
        self.runs.append(run)
        rows = np.tile(np.float32([2, 0]), (len(TOKENS), 1))
        rows[:, 1] += 0.028 * np.sqrt(cost)
        rows.tofile(self.scratch / run)
        return [Logits(TOKENS, 2, self.scratch / run)]

    def source_in_transformers(self, network, tokens):
        return Prediction(self.logits("source"))

    def in_transformers(self, network, tokens, what):
        return Prediction(self.logits("rounded" if network.input_roundings else "twin"))

    def in_llama(self, path, passages, what):
        return self.logits("widened")

    def llama(self):
        return SimpleNamespace(widen=lambda source, target: None)

    def require_room(self, size):
        self.room = size


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (lm.checkpoint(folder / "source") / "tokenizer.json").unlink()
    up = {gguf_models.UP: lm.weights()["model.layers.0.mlp.up_proj.weight"].astype(np.float32)}
    embedding = {gguf_models.EMBEDDING: lm.weights()["model.embed_tokens.weight"].astype(np.float32)}
    gguf_models.write(folder / "unknown", embedding | up, "Q8_0", architecture="future")
    gguf_models.write(folder / "doubtful", embedding | {"blk.0.new.weight": up[gguf_models.UP]}, "Q8_0")
    lm.gguf(folder / "Q8_0")
    lm.gguf(folder / "F32", "F32")
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch, models):
    def outcome(model="Q8_0", **costs):
        runtimes = Runtimes(tmp_path, **costs)
        passages = SimpleNamespace(tokens=(TOKENS,), items=(), is_cut_short=False)

        def open_trial(job):
            runtimes.job = job
            return nullcontext(runtimes)

        def llama_file(trial, model):
            answers = {"passages": lambda prose: passages, "predict": lambda passages: runtimes.logits("file")}
            return SimpleNamespace(model=model, path=None, context_length=None, **answers)

        monkeypatch.setattr(outputs, "open_trial", open_trial)
        monkeypatch.setattr(outputs, "LlamaFile", llama_file)
        return lm.run({"model": models / model}, models / "source", inputs=None)["model"], runtimes

    return outcome


@pytest.mark.parametrize(
    ("model", "costs", "further_runs"),
    [
        ("Q8_0", {"file": 0.01}, []),
        ("Q8_0", {"file": 50}, ["widened"]),
        ("Q8_0", {"file": 50, "widened": 0.5}, ["widened", "rounded"]),
        ("F32", {"file": 0.5}, ["rounded"]),
    ],
    ids=str,
)
def test_a_further_run_is_made_only_if_a_difference_is_left(run, model, costs, further_runs):
    result, runtimes = run(model, **costs)
    assert (verdict(result), result.reason, runtimes.runs[3:]) == ({}, NO_TOKENIZER, further_runs)
    assert runtimes.room == (4 * sum(each.size for each in lm.weights().values()) if "widened" in further_runs else 0)


@pytest.mark.parametrize(
    ("cost", "rounded", "right"),
    [(1, 1, {}), (1.5, 1, DOUBT), (3, 1, ERROR), (3, TIPPED, DOUBT), (12, TIPPED, DOUBT), (20, TIPPED, ERROR)],
    ids=str,
)
def test_llama_cpp_in_float32_may_be_as_far_from_the_twin_as_bfloat16_is(run, cost, rounded, right):
    assert verdict(run(file=50, widened=cost, rounded=rounded)[0]) == right


@pytest.mark.parametrize(("cost", "right"), [(3, {}), (6, DOUBT), (10, ERROR)])
def test_without_a_float_copy_it_may_be_one_bit_worse_than_its_integer_kernels(run, cost, right):
    result, runtimes = run(file=cost, widened=RunFailure(Cause.UNAVAILABLE, "no room"))
    assert verdict(result) == right
    assert runtimes.caveats == ["llama.cpp's integer kernels may hide a small fault: no room"]


@pytest.mark.parametrize(
    ("model", "source", "doubt"),
    [
        ("Q8_0", 50, None),
        ("unknown", 4, None),
        ("unknown", 25, "the weights"),
        ("doubtful", 0, "blk.0.new.weight"),
    ],
)
def test_a_twin_that_may_have_other_weights_proves_no_fault(run, model, source, doubt):
    result, _ = run(model, file=50, widened=50, source=source)
    assert verdict(result) == ({} if doubt else ERROR)
    assert result.reason.endswith(f"it is not known what the converter did to {doubt}" if doubt else NO_TOKENIZER)


@pytest.mark.parametrize("source", [0, Blocked("there is no torch")], ids=["with transformers", "without"])
def test_nan_is_an_error_that_needs_no_further_run(run, source):
    result, runtimes = run(file=np.nan, source=source)
    assert (verdict(result), "widened" in runtimes.runs) == ({"output_not_finite": "error"}, False)


def test_without_transformers_the_step_is_not_done(run):
    result, _ = run(source=Blocked("there is no torch"))
    assert (verdict(result), result.incomplete) == ({}, True)


@pytest.mark.parametrize(("model", "runs"), [("Q8_0", ["source", "twin"]), ("doubtful", [])])
def test_without_llama_cpp_only_a_twin_beyond_doubt_is_measured(run, model, runs):
    result, runtimes = run(model, file=Blocked("there is no llama.cpp"))
    assert (result.incomplete, runtimes.runs) == (True, runs)
