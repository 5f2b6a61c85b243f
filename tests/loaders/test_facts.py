"""The data files, and the formulas in them."""

import pytest

from validator.loaders.facts import fact, facts
from validator.loaders.formulas import Undetermined, evaluate
from validator.loaders.llama_cpp import VERSIONS, Loading, loaders


class Scope:
    def __init__(self, **values):
        self.values = values
        self.functions = {"max": max}

    def value(self, name):
        if name not in self.values:
            raise Undetermined
        return self.values[name]


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("width // heads", 16),
        ("max(heads, 5) if width > 8 else open", 5),
        ("open or heads", True),
        ("open and 0", False),
    ],
)
def test_a_formula(formula, value):
    assert evaluate(formula, Scope(width=64, heads=4)) == value


@pytest.mark.parametrize("formula", ["open + 1", "open and heads", "heads // zero", "name * heads", "name < heads"])
def test_a_formula_without_a_value(formula):
    with pytest.raises(Undetermined):
        evaluate(formula, Scope(heads=4, zero=0, name="x"))


@pytest.mark.parametrize(("name", "section"), [("transformers", "older_defaults"), ("llama_cpp", "keys")])
def test_one_entry_reads_as_the_whole_file_does(name, section):
    whole = facts(name)
    assert {key: fact(name, section, key) for key in whole[section]} == whole[section]
    assert fact(name, "version") == whole["version"]


def test_an_entry_is_sought_in_its_own_section_only():
    assert fact("transformers", "configs", "ViTImageProcessor") is None
    assert fact("transformers", "configs", 'llama":{\n') is None
    assert fact("llama_cpp", "keys", "llama") is None


def test_every_architecture_can_be_read_without_any_key():
    """This works out a formula of each kind for each, so one that the evaluator lacks cannot lie in wait."""
    for architecture in facts(VERSIONS[0])["architectures"]:
        loading = Loading(loaders(architecture)[0], {}, {}, tokens=8)
        assert loading.holds(loading.loader.keys["block_count"].required)
        assert any(loading.holds(condition) for condition in loading.loader.refusals)
        for formula in {size for rule in loading.loader.tensors for size in (rule.when, rule.required, *rule.shape)}:
            loading.holds(formula)
