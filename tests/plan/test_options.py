"""The one table of options, and all that is held to it."""

import dataclasses
from operator import attrgetter

import pytest
import yaml

from tests.support.cli import ROOT, refusal, touch, write
from validator.api.run import find_pairs
from validator.cli.check import check
from validator.github.inputs import action_inputs, read_inputs
from validator.plan.options import LISTS, Checking, Kind, Options, declared_in
from validator.settings import Settings

SETTINGS = [declared for declared in declared_in(Checking) if declared.option.flag]
SAMPLES = {
    Kind.SWITCH: "true",
    Kind.NUMBER: "1",
    Kind.PATH: "folder",
    Kind.GLOBS: "*.md",
    Kind.PART: "2/3",
    Kind.TARGETS: "tensorrt",
    Kind.RULE_IDS: "file_html",
    Kind.QUANT_CONFIG: "quant.json",
}


@pytest.fixture(autouse=True)
def files(in_a_workspace):
    touch("folder/model_int8.onnx")
    write("quant.json", '{"exclude": ["head"]}')


def as_in_action_yml(declared):
    option = declared.option
    entry = {"description": option.help + (" One a line." if option.kind in LISTS else "")}
    if option.kind is Kind.SWITCH:
        entry["default"] = "false"
    elif option.input == "github-token":
        entry["default"] = "${{ github.token }}"
    elif declared.default:
        entry["default"] = str(declared.default)
    return entry


@pytest.mark.parametrize("path", ["action.yml", "composite/action.yml"])
def test_the_action_files_declare_the_table(path):
    declared = yaml.safe_load((ROOT / path).read_text("utf-8"))["inputs"]
    assert declared == {each.option.input: as_in_action_yml(each) for each in action_inputs()}


def settings_of(options):
    (pair,) = find_pairs(options)
    return pair.settings


@pytest.mark.parametrize("declared", SETTINGS, ids=attrgetter("name"))
def test_flag_input_and_key_give_the_same_setting(declared):
    option = declared.option
    sample = SAMPLES[option.kind]
    setting = attrgetter(option.setting)

    words = [option.flag] if option.kind is Kind.SWITCH else [option.flag, sample]
    flags = check.make_context("check", ["--run", *words]).params
    del flags["format_"], flags["output"]
    expected = setting(settings_of(Options(**flags)))
    assert expected != setting(Settings())

    inputs = read_inputs({"INPUT_RUN": "true", f"INPUT_{option.input.upper()}": sample})
    assert setting(settings_of(inputs.options)) == expected

    if option.key:
        write("quantvet.toml", f"[[models]]\nquantized = '.'\n{option.key} = '{sample}'")
        assert setting(settings_of(Options())) == expected


def test_every_option_names_a_real_setting():
    settings = dataclasses.asdict(Settings())
    known = {*settings, *(f"run.{name}" for name in settings["run"])}
    assert {declared.option.setting for declared in declared_in(Checking)} <= known


def test_advice_needs_the_models_to_run():
    assert "--advise has no effect without --run" in refusal("check", "--advise")


def test_a_key_of_the_run_table_is_not_taken_at_the_top():
    write("quantvet.toml", "advise = true")
    assert "`advise` belongs in the table `run`" in refusal("list")
