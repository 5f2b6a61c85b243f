"""Adding a fault, or naming a source, never turns a failure into a pass."""

import numpy as np
import pytest

from tests.support import models
from tests.support.same_codes import LAYERS, ROUTES, WIDTH, judge, rounded, source, write
from tests.support.sweep import SUBJECTS, Edit
from validator.engine import check_pairs
from validator.settings import Pair

TRIALS = 6


def per_channel(rng):
    return rng.lognormal(0, 0.5, WIDTH)


FAULTS = {
    "negated": lambda values, rng: -values,
    "doubled": lambda values, rng: 2 * values,
    "zeroed": lambda values, rng: 0 * values,
    "shifted": lambda values, rng: np.roll(values, 1),
    "shuffled": lambda values, rng: values[..., rng.permutation(WIDTH)],
    "inputs rescaled": lambda values, rng: values * per_channel(rng),
    "outputs rescaled": lambda values, rng: (values.T * per_channel(rng)).T,
    "noise": lambda values, rng: rng.normal(0, values.std(), values.shape),
    "some noise": lambda values, rng: rng.normal(values, 0.3 * values.std()),
    "one value": lambda values, rng: values + np.eye(1, values.size, 5).reshape(values.shape),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", range(TRIALS))
def test_a_further_fault_leaves_a_failure_standing(tmp_path, route, seed):
    """Each fault strikes another tensor. Half of the trials repeat one kind, as a broken tool would."""
    rng = np.random.default_rng([seed, list(ROUTES).index(route)])
    tensors = source()
    bits = int(rng.choice([4, 8]))
    kinds = rng.choice(list(FAULTS), 1 if seed % 2 else len(FAULTS))
    history = []
    has_failed = False
    for number, name in enumerate(rng.permutation(list(tensors))[:5]):
        kind = rng.choice(kinds)
        tensors[name] = FAULTS[kind](tensors[name], rng)
        history.append(f"{name} {kind}")
        step = judge(tmp_path / str(number), route, rounded(tensors, bits))
        assert step.failed or (step.incomplete and not has_failed), history
        has_failed = step.failed


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("fault", ["some noise", "doubled", "one value"])
def test_weights_that_drift_as_if_tuned_excuse_no_bias(tmp_path, route, bits, fault):
    rng = np.random.default_rng(0)
    tensors = source()
    tensors["up_bias"] = FAULTS[fault](tensors["up_bias"], rng)
    assert judge(tmp_path / "alone", route, rounded(tensors, bits)).failed
    tensors |= {name: rng.normal(tensors[name], 0.01 * tensors[name].std()) for name in LAYERS}
    assert judge(tmp_path / "drifted", route, rounded(tensors, bits)).failed


@pytest.mark.parametrize(
    "title", ["CNN, Quark with equalization", "transformer, Quark's SmoothQuant", "transformer, NNCF"]
)
def test_noise_on_more_biases_is_no_correction(tmp_path, title):
    subject = SUBJECTS["onnx"][title](tmp_path)
    groups = [subject.groups["two biases"][0], "two biases", "half of the biases", "all biases"]
    statuses = [subject.status(subject.write(subject.edited(Edit("noise", group)))) for group in groups]
    assert (subject.status(subject.write(subject.tensors)), statuses) == ("success", ["failed"] * 4)


def _with_nan(tensors):
    quantized = rounded(tensors)
    quantized["up"].scales[0, 0] = np.nan
    return quantized


SHOWN_BY_THE_FILE = {
    "zero": lambda tensors: rounded(tensors | {name: 0 * tensors[name] for name in LAYERS}),
    "constant": lambda tensors: rounded(tensors | {name: np.full((WIDTH, WIDTH), 0.01) for name in LAYERS}),
    "NaN scale": _with_nan,
    "NaN gain": lambda tensors: rounded(tensors | {"norm": np.where(np.arange(WIDTH), tensors["norm"], np.nan)}),
}


def _declare_pruning(model, source):
    if model.is_dir():
        (model / "recipe.yaml").write_text("stage:\n  SparseGPTModifier: {}\n  QuantizationModifier: {}\n")
    return source


def _without_config(model, source):
    if source.is_dir():
        (source / "config.json").unlink()
    return source


def _cut_short(model, source):
    file = source / "model.safetensors" if source.is_dir() else source
    file.write_bytes(file.read_bytes()[:2000])
    return source


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("fault", SHOWN_BY_THE_FILE)
def test_what_one_file_shows_stands_whatever_the_source(tmp_path, route, fault):
    model, source_path = write(tmp_path, route, SHOWN_BY_THE_FILE[fault](source()))

    def fails(reference):
        pair = Pair(model, reference, models.settings_of(workspace=tmp_path))
        return any(step.failed for step in check_pairs([pair], only=["invariants", "weights"]).models[0].steps)

    fails_alone = fails(None)
    for spoil in (_declare_pruning, _without_config, _cut_short):
        assert fails(spoil(model, source_path)) or not fails_alone, spoil.__name__
