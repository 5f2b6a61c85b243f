"""GGUF files in the real llama.cpp against their float GGUF, and programs that fail."""

import re
import subprocess
import sys

import pytest

from tests.support import gguf_models
from tests.support import language_models as lm
from tests.support.running import message, verdict
from tests.support.tools import LLAMA, needs_llama

pytestmark = needs_llama


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def source(folder):
    return lm.gguf(folder / "F32.gguf", "F32")


@pytest.fixture(scope="module")
def shown():
    return []


@pytest.fixture(scope="module")
def results(folder, source, shown):
    changes = {
        "sound": {},
        "rope": {"llama.rope.freq_base": 9000.0},
        "context": {"llama.context_length": 256},
        "merges": {"tokenizer.ggml.merges": lm.MERGES[:1]},
        "template": {"tokenizer.chat_template": lm.TEMPLATE.replace(": ", " says ")},
    }
    variants = {name: lm.gguf(folder / f"{name}.gguf", keys=keys) for name, keys in changes.items()}
    variants["coarse"] = lm.gguf(folder / "coarse.gguf", "Q4_0")
    variants["bounded"] = (variants["coarse"], {"max_kl": 0.01})
    variants["within"] = (variants["sound"], {"max_kl": 0.01})
    variants["incomplete"] = lm.gguf(folder / "incomplete.gguf", without=gguf_models.UP)
    return lm.run(variants, source, lambda what, done: shown.append(what))


@pytest.mark.parametrize("name", ["sound", "coarse", "context", "within"])
def test_rounding_and_harmless_keys_pass(results, name):
    result = results[name]
    assert (verdict(result), result.incomplete, result.facts["runtime_kl_divergence"]) == ({}, False, 0)


def test_the_figures_rank_the_variants(results):
    fine, coarse = results["sound"].facts, results["coarse"].facts
    assert 0 < 30 * fine["kl_divergence"] < coarse["kl_divergence"]
    assert fine["top1_agreement"] > coarse["top1_agreement"]
    assert fine["tokens_digest"] == coarse["tokens_digest"]


def test_the_source_runs_once_for_all_variants(results, shown):
    assert len({what.partition(":")[0] for what in shown if "the source in llama.cpp" in what}) == 1


@pytest.mark.parametrize(
    ("name", "rule", "words"),
    [
        ("rope", "output_diverges", "under the source's keys"),
        ("merges", "runtime_tokens_differ", "tokenizes the text otherwise"),
        ("template", "runtime_chat_differs", " says "),
        ("incomplete", "model_does_not_load", gguf_models.UP),
        ("bounded", "output_out_of_bounds", "above the bound of 0.01"),
    ],
)
def test_a_fault_is_named(results, name, rule, words):
    assert verdict(results[name]) == {rule: "error"}
    assert words in message(results[name], rule)


def test_the_divergence_is_that_of_llama_perplexity(folder, source):
    """It scores the second half of each chunk, so with other positions the two agree only within their errors."""
    text = folder / "long.txt"
    text.write_text("\n".join(f"{lm.TEXT} That was day {day * 37}." for day in range(8)))
    model = lm.gguf(folder / "perplexity.gguf", "Q4_0")
    command = [LLAMA / "bin/llama-perplexity", "-t", "1", "-c", "128", "--kl-divergence-base", folder / "base"]
    subprocess.run([*command, "-m", source, "-f", text], check=True, capture_output=True)
    # Its log is written by a thread, and on a busy machine it may exit before the last lines.
    logs = (subprocess.check_output([*command, "-m", model, "--kl-divergence"], text=True) for _ in range(20))
    figures = next(filter(None, (re.search(r"Mean +KLD: +(\S+) ± +(\S+)", log) for log in logs)))
    theirs, error = map(float, figures.groups())
    facts = lm.run({"model": model}, source, inputs=text)["model"].facts
    assert facts["num_samples"] == 8
    assert facts["kl_divergence"] == pytest.approx(theirs, abs=3 * (error + facts["kl_standard_error"]))


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
@pytest.mark.parametrize(
    ("misbehaviour", "rules", "words"),
    [
        ("exit 0", {}, "did not write the logits"),
        ("kill -SEGV $$", {"inference_failed": "error"}, "SIGSEGV"),
        ("exec sleep 60", {"inference_limit_exceeded": "error"}, "longer than the limit"),
        ("echo 'unknown model architecture' >&2; exit 1", {}, "too old"),
    ],
)
def test_a_program_that_fails_is_never_a_pass(tmp_path, source, misbehaviour, rules, words):
    (tmp_path / "llama-tokenize").symlink_to(LLAMA / "bin/llama-tokenize")
    script = tmp_path / "llama-results"
    script.write_text(f'#!/bin/sh\ncase "$2" in *victim*) {misbehaviour};; esac\nexec "{LLAMA}/bin/llama-results" "$@"')
    script.chmod(0o755)
    model = lm.gguf(source.parent / "victim.gguf")
    seconds = 3 if "sleep" in misbehaviour else 600
    result = lm.run({"model": model}, source, llama_cpp=tmp_path, timeout_seconds=seconds)["model"]
    assert verdict(result) == rules
    assert result.failed or result.incomplete
    assert words in (result.reason or result.findings[0].message)


def test_programs_are_not_taken_from_the_working_directory(tmp_path, source, monkeypatch):
    for name in ("llama-tokenize", "llama-results"):
        (tmp_path / name).symlink_to(LLAMA / "bin" / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", ".")
    result = lm.run({"model": lm.gguf(source.parent / "any.gguf")}, source, llama_cpp=None)["model"]
    assert result.incomplete
    assert "--llama-cpp" in result.reason
