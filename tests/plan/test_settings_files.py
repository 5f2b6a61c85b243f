"""The quant config, context files and quantvet.toml."""

import shutil
import unicodedata
from pathlib import Path

import pytest

from tests.support.cli import ROOT, commit_all, listed, refusal, touch, write
from validator.api.run import find_pairs
from validator.plan.config.quant import load_quant_config
from validator.plan.options import Options
from validator.report import Severity
from validator.settings import Override, QuantConfig, RunSettings, Settings
from validator.system.errors import UsageError

FIXTURES = ROOT / "tests/fixtures/settings"
GGUF = "models/größe 7B-Q4_K_M.gguf"
QUANT = QuantConfig(
    ("lm_head", "*.bias", "größe.weight"), ("/head/Gemm", r"^/layer\.[0-3]/.*"), ("Conv", "MatMul"), 50, 7
)
ENCODINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "two boms": lambda text: ("\ufeff" + text).encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-be"),
    "ctrl-z": lambda text: f"{text}\x1a".encode(),
    "crcrlf": lambda text: text.replace("\n", "\r\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.fixture(autouse=True)
def files(in_a_workspace):
    touch("models/fp32/model.onnx", "models/int8/model.onnx", GGUF, "models/imatrix.gguf", "samples/0.npz")


def test_the_stored_quant_config_and_plan():
    assert load_quant_config(FIXTURES / "quant_config.json") == QUANT
    assert load_quant_config((FIXTURES / "quant_config.json").read_text("utf-8")) == QUANT
    plan = QuantConfig(("lm_head",), ("/stem/Conv", "/head/Gemm"), random_seed=3)
    assert load_quant_config(str(FIXTURES / "quant_plan.json")) == plan


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ('{"exclude": "lm_head", "max_samples": "5"}', QuantConfig(("lm_head",), max_samples=5)),
        ('{"exclude": [412], "max_samples": 5.0, "seed": 0}', QuantConfig(("412",), max_samples=5, random_seed=0)),
        ('{"onnx_specific": null, "exclude": null, "nodes_to_include": ["a"], "per_channel": true}', QuantConfig()),
        ({"exclude": ("a", "a")}, QuantConfig(("a",))),
    ],
)
def test_quant_configs_as_people_write_them(given, expected):
    assert load_quant_config(given) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"exlude": ["a"]}', "q.json, line 2: `exlude` is not a key .* did you mean `exclude`"),
        ('{\n"max_samples": 0}', "line 2: `max_samples` must be at least 1, not 0"),
        ('{"max_samples": true}', "must be a number"),
        ('{"max_samples": 1' + "0" * 400 + "}", "max_samples"),
        ('{"exclude": ["a"],\n"exclude": ["b"]}', "line 2: `exclude` is given twice"),
        ('{"seed": 1,\n"random_seed": 2}', "keep one"),
        ('{"exclude": [["a"]]}', "a string or a list of strings"),
        ('{"exclude": ["a",\n]}', "no comma after the last item"),
        ("{'exclude': []}", "double quotes"),
        ("```json\n{}\n```", "line 1: .*Markdown fence"),
        ('{"nodes_to_exclude": ["^a\\.b"]}', "backslash twice"),
        ('{\n\n"nodes_to_exclude": ["^(a"]}', "line 3: .* not a regular expression"),
        ('{"exclude": "' + "[" * 1000 + '"}', "limit"),
        ('{"a":' + "[" * 100_000, "nested too deeply"),
        (" " * (5 << 20), "larger than 4 MiB"),
        ('{\n"exclude": "größe"}'.encode("cp1252"), "line 2: the text is neither UTF-8 nor UTF-16"),
        ("[]", "a JSON object is expected"),
        ("", "is empty"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_wrong_quant_config_gets_file_line_and_cause(content, message):
    with pytest.raises(UsageError, match=message):
        load_quant_config(str(write("q.json", content)))


@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_the_stored_config_however_it_is_saved(encoding):
    for name in ("quantvet.toml", "quant_config.json"):
        write(name, ENCODINGS.get(encoding, str.encode)((FIXTURES / name).read_text("utf-8")))
    onnx, gguf = find_pairs(Options())
    overrides = (
        Override("file_html", Severity.WARNING),
        Override("weight_ruined", None, ("lm_head", "lm_head.*")),
        Override("weight_ruined", Severity.ERROR, ("*.bias", "*.bias.*")),
    )
    run = RunSettings(
        enabled=True,
        inputs=Path("samples"),
        rtol=0.01,
        atol=0.001,
        min_sqnr=12.5,
        min_cosine=0.98,
        dims={"batch": 2, "sequence": 32},
        timeout_seconds=120,
        memory_mib=4096,
    )
    assert (onnx.quantized, onnx.source) == (Path("models/int8/model.onnx"), Path("models/fp32/model.onnx"))
    assert onnx.settings == Settings(
        quant_config=QUANT,
        source_model_dir=Path("models/fp32"),
        quantized_model_dir=Path("models/int8"),
        ignore=("README.md", "notes/*"),
        overrides=overrides,
        min_verified_fraction=0.95,
        min_weight_sqnr=20,
        run=run,
    )
    assert (gguf.quantized, gguf.source, gguf.settings.strict) == (Path(GGUF), None, True)
    assert gguf.settings.quant_config == QuantConfig(("token_embd",), max_samples=10)
    assert gguf.settings.overrides == (*overrides, Override("file_html", Severity.NOTE))
    assert (gguf.settings.imatrix, gguf.settings.run.dims["sequence"]) == (Path("models/imatrix.gguf"), 16)


def test_flags_win_over_the_config():
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    touch("other.onnx")
    flags = {"source": "other.onnx", "quant_config": "{}", "rtol": 0.0, "ignore_rules": ("file_html",)}
    (pair,) = find_pairs(Options(paths=("models/int8/model.onnx",), **flags))
    assert (pair.source, pair.settings.quant_config, pair.settings.run.rtol) == (Path("other.onnx"), QuantConfig(), 0)
    assert (pair.settings.overrides[-1], pair.settings.min_weight_sqnr) == (Override("file_html", None), 20)


def test_pyproject_counts_only_if_it_has_our_table():
    write("pyproject.toml", "this is [not toml")
    assert len(listed()) == 2
    write("pyproject.toml", "[[tool.quantvet.models]]\nquantized = 'models\\int8'\n")
    assert listed() == {"models/int8/model.onnx": "models/fp32/model.onnx"}


def test_paths_start_at_the_config_and_accents_may_be_decomposed():
    write("ci/settings.toml", unicodedata.normalize("NFD", f'[[models]]\nquantized = "../{GGUF}"'))
    assert [unicodedata.normalize("NFC", name) for name in listed("--config", "ci/settings.toml")] == [GGUF]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nstrcit = true", "quantvet.toml, line 2: `strcit` is not a known key; did you mean `strict`?"),
        ("ignore-rules = ['file_html']", "did you mean `rules`"),
        ("run = true", "enabled = true"),
        ("min_weight_sqnr = 3", "did you mean `min-weight-sqnr`?"),
        ("[[models]]\nquantized='models'\nstrict=true\n[[models]]\nquantized='x'\nstrict=3", "line 6: `strict` must"),
        ("[rules]\nfile_htm = 'off'", "line 2: `file_htm` is not a rule; did you mean `file_html`?"),
        ("[rules]\nfile_html = 'warn'", "did you mean `warning`?"),
        ("[rules.file_html]\nlm_head.weight = 'off'", "needs quotes"),
        ("min-verified-fraction = 99", "must be between 0 and 1"),
        ("[[models]]\nsource = 'models'", "needs `quantized`"),
        ("[[models]]\nquantized = 'gone/*.onnx'", "line 2: `quantized` is gone/*.onnx, which matches no model"),
        ("[[models]]\nquantized = 'models/int8'\nsource = 'gone.onnx'", "gone.onnx, named as the source of"),
        ('[[models]]\nquantized = "models\\new.onnx"', "line 2: `quantized` holds a control character"),
        ('[[models]]\nquantized = "models\\int8"', "line 2: this is not valid TOML (write a path with /"),
        ("libggml = 'lib.so'", "loaded only from a flag"),
        ("[run]\ncustom-op-library = 'lib.so'", "loaded only from a flag"),
        ("#" * 300_000, "larger than 256 KiB"),
        ("skip = '" + "a/" * 600 + "'", "1,200 characters in a path, above the limit"),
        (f"ignore = {['*a' * 400] * 50}", "40,000 characters of patterns, above the limit"),
        ("[rules.file_html]\n" + "".join(f"t{i} = 'off'\n" for i in range(2001)), "2,001 severities, above the limit"),
        ("a" + ".a" * 100_000 + " = 1", "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_config_gets_file_line_and_cause(content, message):
    write("quantvet.toml", content)
    assert message in refusal("list")


@pytest.mark.parametrize(
    "setting",
    [
        "quant-config = '{}'",
        "imatrix = '{}'",
        "run.inputs = '{}'",
        "[[models]]\nquantized = '{}'",
        "[[models]]\nquantized = 'models'\nsource-model-dir = '{}'",
    ],
)
@pytest.mark.parametrize("path", ["../outside", "link", "link/file", "models/*/../../../outside", "ABSOLUTE"])
def test_the_config_cannot_leave_the_workspace(setting, path, tmp_path):
    write("../outside/file")
    Path("link").symlink_to("../outside")
    write("quantvet.toml", setting.format(path.replace("ABSOLUTE", str(tmp_path / "outside"))))
    assert "leads out of the workspace" in refusal("list")


def test_a_config_that_is_a_link_to_elsewhere_is_not_read():
    Path("quantvet.toml").symlink_to(write("../private.toml", "private_key = 1"))
    assert "private_key" not in refusal("list")


@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_the_stored_contexts_however_they_are_saved(encoding):
    names = ("session_context.json", "run_manifest.yaml")
    for name in names:
        write(name, ENCODINGS.get(encoding, str.encode)((FIXTURES / name).read_text("utf-8")))
    (pair,) = find_pairs(Options(contexts=names))
    assert (pair.quantized, pair.source) == (Path("models/int8/model.onnx"), Path("models/fp32/model.onnx"))
    folders = (pair.settings.source_model_dir, pair.settings.quantized_model_dir)
    assert folders == (Path("models/fp32"), Path("models/int8"))


def test_flags_win_over_a_context_whose_paths_may_then_be_stale():
    write("c.yaml", "source_model_path: gone.onnx\nquantized_model_path: models\\int8\\model.onnx")
    assert "c.yaml, line 1: `source_model_path` is gone.onnx, which does not" in refusal("list", "--context", "c.yaml")
    assert listed("--context", "c.yaml", "--source", GGUF) == {"models/int8/model.onnx": GGUF}


def test_a_context_path_starts_at_the_file_or_here_but_not_at_both():
    write("models/c.json", '{"quantized_model_path": "int8/model.onnx"}')
    assert list(listed("--context", "models/c.json")) == ["models/int8/model.onnx"]
    touch("int8/model.onnx")
    assert "could be models/int8/model.onnx or int8/model.onnx" in refusal("list", "--context", "models/c.json")


def test_only_a_context_that_is_not_committed_may_point_elsewhere():
    commit_all()
    outside = write("../m_int8.onnx").resolve()
    write("c.yaml", f"quantized_model_path: {outside}")
    assert list(listed("--context", "c.yaml")) == [outside.as_posix()]
    commit_all()
    assert "leads out of the workspace" in refusal("list", "--context", "c.yaml")


def test_yaml_aliases_work_but_do_not_multiply():
    levels = "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(30))
    write("c.yaml", f"a0: &a0 {{quantized_model_path: models/int8/model.onnx}}\n{levels}outputs: *a30\n")
    assert list(listed("--context", "c.yaml")) == ["models/int8/model.onnx"]
    write("c.yaml", f"x: &x [{'a, ' * 1000}]\ny: &y [{'*x, ' * 1000}]\nquantized_model_path: [{'*y, ' * 1000}]")
    assert "must be a string" in refusal("list", "--context", "c.yaml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("workflow: ptq", "gives no quantized_model_path"),
        ("quantized_model_path: a\nquantized_model_path: b", "line 2: `quantized_model_path` is given twice"),
        ("quantized_model_path: a\noutputs:\n  quantized_model_path: b", "line 3: `quantized_model_path` is b here"),
        ("outputs:\n\tquantized_model_path: a", "line 2: this is not valid YAML"),
        ("a: 1\n---\nb: 2", "a second YAML document"),
        ("a: " + "[" * 1200, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_context_gets_file_line_and_cause(content, message):
    assert message in refusal("list", "--context", write("c.yaml", content))
