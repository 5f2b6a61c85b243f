"""`--receipt` and `quantvet verify`."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from google.protobuf import json_format
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement

from tests.plan.conftest import in_a_workspace  # noqa: F401
from tests.support.checkpoints import FIXTURES
from tests.support.cli import ROOT, quantvet, refusal, sound_pair, write

CHECK = ("check", "model", "--source", "source")


def digests(folder):
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in Path(folder).iterdir()}


def named(descriptors):
    return {each["name"]: each["digest"]["sha256"] for each in descriptors}


def receipt_of(*words, path="receipt.json"):
    assert quantvet(*words, "--receipt", path).exit_code in (0, 1)
    return json.loads(Path(path).read_text())


def verdict(*words):
    return quantvet("verify", *words).exit_code


@pytest.fixture(autouse=True)
def pair(in_a_workspace):  # noqa: F811
    shutil.copytree(FIXTURES / "source", "source")
    shutil.copytree(FIXTURES / "ct_w4a16", "model")
    write("model/modeling.py", "pass")


def test_a_receipt_is_a_valid_statement_of_every_file():
    receipt = receipt_of(*CHECK, "--ignore-rule", "side_file_extra")
    Statement.copy_from_pb(json_format.ParseDict(receipt, statement_pb2.Statement())).validate()
    (model,) = receipt["predicate"]["models"]
    assert (named(receipt["subject"]), named(model["source"]["files"])) == (digests("model"), digests("source"))
    assert model["settings"] == {"overrides": [{"rule": "side_file_extra", "severity": None, "subjects": ["*"]}]}
    assert "outputs" in [each["step"] for each in model["not_checked"]]
    assert receipt == receipt_of(*CHECK, "--ignore-rule", "side_file_extra")


def test_it_travels_with_the_model():
    receipt_of(*CHECK, path="model/receipt.json")
    receipt_of(*CHECK, path="model/receipt.json")
    receipt_of(*CHECK, path="../outside.json")
    assert verdict("../outside.json", ".") == 0
    shutil.move("model", "../download")
    write("../download/README.md", "A model card")
    assert verdict("../download/receipt.json") == verdict("../download/receipt.json", "../download") == 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda: write("model/model.safetensors", Path("model/model.safetensors").read_bytes()[:-1] + b"\xff"), "SHA"),
        (lambda: write("model/modeling.py", "fail"), "modeling.py has another"),
        (lambda: Path("model/recipe.yaml").unlink(), "recipe.yaml: the file does not exist"),
        (lambda: write("model/chat_template.jinja"), "chat_template.jinja was not there"),
        (lambda: write("model/adapter_model.safetensors"), "adapter_model.safetensors was not there"),
        (
            lambda: write("receipt.json", Path("receipt.json").read_text().replace('"success"', '"partial"', 1)),
            "partial",
        ),
    ],
)
def test_one_byte_one_file_or_the_status_fails_it(change, said):
    receipt_of(*CHECK)
    assert verdict("receipt.json", "model") == 0
    change()
    result = quantvet("verify", "receipt.json", "model")
    assert (result.exit_code, said in result.stdout) == (1, True)


def test_a_model_that_did_not_succeed_does_not_verify_and_check_takes_no_receipt_as_proof():
    receipt_of(*CHECK, path="model/receipt.json")
    shutil.rmtree("source")
    assert receipt_of("check", "model")["predicate"]["status"] == "partial"
    assert verdict("receipt.json", "model") == 1


def test_several_models_are_named_from_the_folder_that_they_share_and_waivers_are_listed():
    sound_pair("a/fp32/model.onnx", "a/int8/model.onnx", external=True)
    shutil.copytree(ROOT / "examples/demo", "b", ignore=shutil.ignore_patterns("int8", "*.py"))
    Path("b/broken").rename("b/int8")
    quantvet("check", "a", "b", "--format", "json", "--output", "base.json")
    receipt = receipt_of("check", "a", "b", "--baseline", "base.json", "--fail-on", "new")
    assert list(named(receipt["subject"])) == ["a/int8/model.onnx", "a/int8/model.onnx.data", "b/int8/model.onnx"]
    waived = [model["waived"] for model in receipt["predicate"]["models"]]
    assert waived == [[], [{"rule": "weight_mismatch", "subjects": ["conv2.weight"]}]]
    assert verdict("receipt.json") == 0


@pytest.mark.parametrize("flags", [(), ("--stream",)])
def test_a_receipt_for_the_hub_names_the_commit_and_fits_a_download(hub, flags):
    commits = [hub.publish(f"org/{name}", name) for name in ("model", "source")]
    receipt = receipt_of("check", "hf://org/model", "--source", "hf://org/source", *flags)
    (model,) = receipt["predicate"]["models"]
    assert [model["commit"], model["source"]["commit"]] == commits
    assert (named(receipt["subject"]), verdict("receipt.json", "model")) == (digests("model"), 0)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("receipt:v1", "receipt:v2", "later version"),
        ('"config.json"', '"../source/config.json"', "is not a receipt"),
        ('"subject"', '"object"', "is not a receipt"),
        ('"models": [', '"models": [7,', "is not a receipt"),
        ("{", "", "not valid JSON"),
    ],
)
def test_what_is_no_receipt_is_refused(old, new, said):
    receipt_of(*CHECK)
    write("receipt.json", Path("receipt.json").read_text().replace(old, new))
    assert said in refusal("verify", "receipt.json", "model")


@pytest.mark.parametrize("path", ["model", "model/config.json", "model/model.safetensors"])
def test_it_never_takes_the_place_of_a_model(path):
    assert "--receipt takes" in refusal(*CHECK, "--receipt", path)


def test_a_receipt_of_the_first_version_still_verifies():
    assert verdict(ROOT / "tests/fixtures/reports/receipt-v1.json", FIXTURES / "ct_w4a16") == 0
