"""The Action as the runner drives it, through the real PyGithub, against a stand-in on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from tests.support import checkpoints
from tests.support.github_stand_in import BOT, TOKEN, Fault, StandIn
from tests.support.reports import failing, finding, model, passing, save, without_source
from validator.cli import main
from validator.github import api, inputs, workspace
from validator.github.comment import marker
from validator.report import Report, Severity
from validator.report.json_v1_reader import load_report

ROOT = Path(__file__).parents[2]
HEAD, BASE = "a1" * 20, "b2" * 20
PULL_REQUEST = {"pull_request": {"number": 7, "base": {"sha": BASE}, "head": {"sha": HEAD}}}
PUSH = {"before": BASE, "after": HEAD, "ref": "refs/heads/topic"}
QUEUE = {"merge_group": {"head_ref": f"refs/heads/gh-readonly-queue/main/pr-9-{BASE}", "base_sha": BASE}}
QUEUE["merge_group"]["head_sha"] = HEAD


@dataclass
class Result:
    code: int
    log: str
    outputs: dict
    summary: str

    def commands(self, name):
        """Those that the runner would obey."""
        live = re.sub(r"(?ms)^::stop-commands::(\w+)$.*?^::\1::$", "", self.log)
        return re.findall(rf"(?m)^ *::{name}\b.*", live)


class Job:
    def __init__(self, folder, github):
        self.github, self.files, self.workspace = github, folder, folder / "workspace"
        self.workspace.mkdir()
        self.event, self.payload, self.env = "pull_request", PULL_REQUEST, {}

    def run(self, report=None, process=False, args=(), **given):
        """With `report`, the Action publishes that instead of checking models."""
        if report is not None:
            given["reports"] = save(report, self.workspace / "saved.json").name
        output, summary, event = (self.files / name for name in ("output", "summary", "event.json"))
        output.write_text("")
        summary.write_text("")
        event.write_text(json.dumps(self.payload))
        # These tests run in workflows too, whose token, pull request and proxy must stay out of them.
        env = {name: None for name in os.environ if re.match(r"GITHUB_|INPUT_|RUNNER_|(?i:.*_proxy)", name)}
        env |= {
            "GITHUB_ACTIONS": "true",
            "GITHUB_REPOSITORY": "team/models",
            "GITHUB_EVENT_NAME": self.event,
            "GITHUB_EVENT_PATH": str(event),
            "GITHUB_WORKSPACE": str(self.workspace),
            "GITHUB_OUTPUT": str(output),
            "GITHUB_STEP_SUMMARY": str(summary),
            "INPUT_GITHUB-TOKEN": TOKEN,
            **{f"INPUT_{name.upper().replace('_', '-')}": value for name, value in given.items()},
            **self.env,
            "GITHUB_API_URL": self.github.url,
        }
        if process:
            env = {name: value for name, value in {**os.environ, **env}.items() if value is not None}
            command = [sys.executable, "-I", "-X", "utf8", str(ROOT / "entrypoint.py"), *args]
            done = subprocess.run(command, env=env, cwd=self.workspace, capture_output=True, encoding="utf-8")
            code, log = done.returncode, done.stdout + done.stderr
        else:
            done = CliRunner().invoke(main, args, env=env)
            code, log = done.exit_code, done.output
        assert TOKEN not in log + summary.read_text("utf-8") + "".join(self.github.bodies)
        outputs = dict(line.split("=", 1) for line in output.read_text().splitlines())
        return Result(code, log, outputs, summary.read_text("utf-8"))

    def add_models(self, **folders):
        for folder, demo in folders.items():
            shutil.copytree(ROOT / "examples" / "demo" / demo, self.workspace / folder, dirs_exist_ok=True)

    def checked(self):
        return [entry.quantized for entry in load_report(self.workspace / "validation_report.json").models]


@pytest.fixture
def github():
    stand_in = StandIn()
    yield stand_in
    stand_in.close()


@pytest.fixture
def job(tmp_path, github, monkeypatch):
    monkeypatch.setattr(api, "PAUSE_SECONDS", 0.01)
    return Job(tmp_path, github)


def test_a_failing_run_posts_a_comment_and_a_passing_one_updates_it(job, github):
    job.add_models(fp32="fp32", int8="broken")
    paths = {"quantized_model_path": "int8/model.onnx", "source_model_path": "fp32/model.onnx"}
    result = job.run(process=True, **paths)
    assert result.code == 1
    assert int(result.outputs.pop("error-count")) >= len(result.commands("error file=int8/model.onnx")) > 0
    assert result.outputs.pop("warning-count").isdigit()
    files = {"report-path": "validation_report.md", "json-path": "validation_report.json"}
    files["html-path"] = "validation_report.html"
    assert "Failed:" in (job.workspace / files["html-path"]).read_text("utf-8")
    assert result.outputs == {"ok": "false", "status": "failed", **files}
    assert result.summary == (job.workspace / "validation_report.md").read_text("utf-8")
    assert "Did quantization run, and in which scheme? (Step 4: fuzzy)" in result.summary
    (body,) = github.bodies
    assert "Step 4" not in body
    assert result.summary.startswith(body.removeprefix(f"{marker('')}\n"))

    job.add_models(int8="int8")
    result = job.run(process=True, **paths)
    assert (result.code, result.outputs["status"], result.commands("error")) == (0, "success", [])
    assert ["PASS" in body for body in github.bodies] == [True]


def test_no_input_is_needed_and_empty_ones_are_the_defaults(job):
    job.add_models(fp32="fp32", int8="int8")
    bare = job.run()
    empty = job.run(**dict.fromkeys(action_file()["inputs"].keys() - {"github-token"}, ""))
    assert (bare.code, bare.outputs, bare.summary) == (0, empty.outputs, empty.summary)
    assert re.search(r"(?s)Source\*\* `fp32/model.onnx`.*\| `int8/model.onnx` \|", bare.summary)


@pytest.mark.parametrize(
    "wrong",
    [
        {"comment": "sometimes"},
        {"strict": "maybe\n::error::x"},
        {"rtol": "nan"},
        {"min_cosine": "2"},
        {"quantized_model_path": "absent.onnx"},
        {"reports": "absent.json"},
        {"reports": "a.json", "shard": "1/2"},
    ],
    ids=str,
)
def test_a_wrong_input_exits_with_2_and_one_annotation(job, github, wrong):
    result = job.run(**wrong)
    assert (result.code, len(result.commands("error")), result.outputs["ok"]) == (2, 1, "false")
    assert github.requests == []


def test_inputs_are_read_as_the_runner_passes_them():
    options = inputs.read_inputs(
        {
            "GITHUB_WORKSPACE": "/github/workspace",
            "RUNNER_WORKSPACE": "/no/such/work/models",
            "INPUT_QUANTIZED-MODEL-PATH": "/github/workspace/a b.onnx\r\n\n /no/such/work/models/models/c,d.onnx\n",
            "INPUT_IGNORE_RULES": "a, b\nc",
            "INPUT_STRICT": "True",
            "INPUT_MIN-SQNR": "12.5",
        }
    ).options
    assert (options.paths, options.ignore_rules) == (("a b.onnx", "c,d.onnx"), ("a", "b", "c"))
    assert (options.strict, options.min_sqnr) == (True, 12.5)


def action_file(folder="."):
    return yaml.safe_load((ROOT / folder / "action.yml").read_text())


def test_the_action_files_the_program_and_the_documents_agree(job):
    declared, composite = action_file(), action_file("composite")
    assert composite["inputs"] == declared["inputs"]
    passed = composite["runs"]["steps"][-1]["env"]
    for name in declared["inputs"]:
        assert passed[f"INPUT_{name.upper().replace('-', '_')}"] == f"${{{{ inputs.{name} }}}}"
    outputs = job.run(passing(), sarif="true").outputs
    assert composite["outputs"].keys() == declared["outputs"].keys() == outputs.keys()
    assert json.loads((job.workspace / outputs["sarif-path"]).read_bytes())["version"] == "2.1.0"

    defaults = {f"INPUT_{name.upper()}": entry.get("default", "") for name, entry in declared["inputs"].items()}
    assert replace(inputs.read_inputs(defaults), token="") == inputs.read_inputs({})
    asked = {each.option.input for each in inputs.action_inputs()}
    assert asked == declared["inputs"].keys()

    manual = (ROOT / "docs" / "action.md").read_text("utf-8")
    assert [name for name in (*asked, *outputs) if f"`{name}`" not in manual] == []
    for path in (ROOT / "examples" / "workflows").iterdir():
        steps = [step for each in yaml.safe_load(path.read_text())["jobs"].values() for step in each["steps"]]
        ours = [step.get("with", {}).keys() for step in steps if "/quantvet@" in step.get("uses", "")]
        assert ours
        assert all(given <= asked for given in ours)


def test_a_float_file_named_as_the_quantized_model_fails_unless_it_is_a_source(job):
    job.add_models(out="fp32", fp32="fp32", int8="int8")
    assert "quantization_did_not_run" in job.run(quantized_model_path="int8/model.onnx\nout/model.onnx").summary
    assert job.run(quantized_model_path="int8/model.onnx\nfp32/model.onnx").code == 0
    assert job.run(quantized_model_path="out").code == 0


def test_a_checkout_without_models_costs_a_warning_but_no_checkout_fails(job, github):
    result = job.run()
    assert (result.code, "actions/checkout" in result.commands("error")[0]) == (2, True)
    (job.workspace / ".git").mkdir()
    result = job.run()
    assert (result.code, len(result.commands("warning")), github.bodies) == (0, 1, [])
    assert job.run(quantized_model_path="*.onnx").code == 2


def test_the_ref_names_the_pull_request_if_the_payload_does_not(job, github):
    job.payload, job.env = {}, {"GITHUB_REF": "refs/pull/9/merge"}
    job.run(failing())
    assert [comment["pull"] for comment in github.comments] == [9]


def test_report_files_that_cannot_be_written_cost_a_warning(job):
    (job.workspace / "taken").write_text("")
    result = job.run(passing(), report_dir="taken/reports")
    assert (result.code, len(result.commands("warning")), "json-path" in result.outputs) == (0, 1, False)


@pytest.mark.skipif(os.name != "posix", reason="needs symlinks")
def test_a_report_dir_that_links_out_of_the_workspace_is_not_followed(job):
    (job.files / "outside").mkdir()
    (job.workspace / "out").symlink_to(job.files / "outside")
    assert "symlink" in job.run(passing(), report_dir="out").commands("warning")[0]
    assert list((job.files / "outside").iterdir()) == []


def test_names_issue_no_commands_and_annotations_keep_to_the_limit(job):
    name = "x\n::add-mask::y\r##[error]z%0A"
    models = [model(finding(name), finding(name, severity=Severity.WARNING), path=f"::a,{i}") for i in range(20)]
    result = job.run(Report(tuple(models)))
    assert (len(result.commands("error")), len(result.commands("warning"))) == (10, 6)
    assert len(result.commands("")) == 16
    assert "##[" not in result.log
    assert result.commands("error")[0].startswith("::error file=%3A%3Aa%2C0,title=bias_scale_mismatch::")
    assert "z%250A" in result.commands("error")[0]


def test_comment_and_summary_keep_to_their_limits(job, github):
    result = job.run(Report(tuple(model(finding(), path=f"модель/{i}.onnx") for i in range(800))))
    assert 65_536 < len(result.summary.encode()) <= 2**20
    assert "800 of 800 models failed" in github.bodies[0]


def test_an_unchanged_comment_is_left_alone(job, github):
    job.run(failing())
    github.comments[0]["body"] = github.bodies[0].replace("\n", "\r\n").strip()
    job.run(failing())
    assert len(github.writes) == 1


def test_comment_failure_starts_only_on_a_failure_and_turns_to_a_pass(job, github):
    job.run(passing(), comment="failure")
    assert github.bodies == []
    job.run(failing(), comment="failure")
    job.run(passing(), comment="failure")
    assert ["PASS" in body for body in github.bodies] == [True]


def test_comment_never_asks_nothing(job, github):
    assert job.run(failing(), comment="never").code == 1
    assert github.requests == []


def test_each_key_has_its_own_comment(job, github):
    keys = ["", "a", "ab", "a -->", "a --> b"]
    for key in keys:
        job.run(passing(), comment_key=key)
    job.run(failing(), comment_key="a")
    assert ["FAIL" in body for body in github.bodies] == [False, True, False, False, False]
    assert all(body.partition("\n")[0].count("--") == 2 for body in github.bodies)


@pytest.mark.parametrize("login", [BOT, "a-person", "an-app[bot]"])
def test_the_comment_is_found_among_many_and_is_never_someone_elses(job, github, login):
    github.login = login
    for author in (author for author in (BOT, "a-person", "an-app[bot]", "other[bot]", None) if author != login):
        github.add_comment(f"{marker('')}\ncopied", author)
    github.add_comment(f"> {marker('')}\nquoted", login)
    for number in range(250):
        github.add_comment(f"remark {number}", "a-person")
    others = github.bodies
    job.run(failing())
    job.run(passing())
    assert github.bodies[:-1] == others
    assert "PASS" in github.bodies[-1]


def test_the_double_from_a_race_is_removed(job, github):
    for _ in range(2):
        github.add_comment(f"{marker('')}\nold", BOT)
    job.run(passing())
    assert ["PASS" in body for body in github.bodies] == [True]


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        (Fault("POST", 403, message="Resource not accessible by integration"), "pull-requests: write"),
        (Fault("", 401, message=f"Bad credentials {TOKEN}"), "valid github-token"),
        (Fault("", 403, message="API rate limit exceeded", headers={"X-RateLimit-Remaining": 0}), "limit has reset"),
        (Fault("POST", 429, headers={"Retry-After": 3600}), "limit has reset"),
        (Fault("POST", 502), "again later"),
        (Fault("POST", "drop"), "can reach GITHUB_API_URL"),
    ],
    ids=["read-only", "bad token", "rate limit", "secondary rate limit", "5xx", "connection lost"],
)
def test_an_api_fault_costs_the_entrypoint_one_warning(job, github, fault, remedy):
    github.faults.append(fault)
    result = job.run(passing(), process=True)
    (warning,) = result.commands("warning")
    assert remedy in warning
    assert (result.code, result.outputs["ok"], github.bodies) == (0, "true", [])
    assert "PASS" in result.summary
    assert len(github.writes) <= api.ATTEMPTS


@pytest.mark.parametrize(
    "fault",
    [
        Fault("", "hang"),
        Fault("", "trickle"),
        Fault("POST", "hang"),
        Fault("", 500),
        Fault("", 404),
        Fault("", 200, message="not a list"),
        Fault("POST", 422),
        Fault("POST", 403, message="Unable to create comment because issue is locked."),
    ],
    ids=lambda fault: f"{fault.request} {fault.status}",
)
def test_an_api_fault_leaves_a_failure_a_failure(job, github, monkeypatch, fault):
    monkeypatch.setattr(api, "BUDGET_SECONDS", 0.8)
    github.faults.append(fault)
    result = job.run(failing())
    assert (result.code, len(result.commands("warning")), github.bodies) == (1, 1, [])
    assert len(github.writes) <= 1


@pytest.mark.parametrize("token", ["", "two\nlines"])
def test_an_unusable_token_costs_one_warning(job, github, token):
    result = job.run(passing(), github_token=token)
    assert (result.code, len(result.commands("warning")), github.requests) == (0, 1, [])
    assert "lines" not in result.log


@pytest.mark.parametrize(
    ("fault", "posts"),
    [
        (Fault("POST", 502, stored=True), 1),
        (Fault("POST", "drop", stored=True), 1),
        (Fault("POST", 502, times=1), 2),
        (Fault("POST", 403, times=1, headers={"Retry-After": 0}), 2),
        (Fault("GET", 503, times=2), 1),
    ],
)
def test_a_retry_leaves_one_comment(job, github, fault, posts):
    github.faults.append(fault)
    assert job.run(failing()).commands("warning") == []
    assert (len(github.bodies), len(github.writes)) == (1, posts)


def test_no_comment_is_added_while_its_author_cannot_be_told(job, github):
    github.login = "a-person"
    job.run(failing())
    github.faults.append(Fault("/user", 500))
    assert len(job.run(passing()).commands("warning")) == 1
    assert len(github.writes) == 1


def pull(number, sha=HEAD, state="open", repo="team/models"):
    return {"number": number, "state": state, "head": {"sha": sha, "repo": {"full_name": repo}}}


def commented_on(github):
    return [comment["pull"] for comment in github.comments]


def test_enterprise_server(job, github):
    github.prefix, github.login = "/api/v3", "an-app[bot]"
    job.run(failing())
    job.run(passing())
    assert ["PASS" in body for body in github.bodies] == [True]


@pytest.mark.parametrize(
    ("event", "payload", "pulls", "expected"),
    [
        ("push", PUSH, [pull(1, state="closed"), pull(2, sha=BASE), pull(3)], [3]),
        ("push", PUSH, [], []),
        ("push", {**PUSH, "ref": "refs/tags/v1"}, [pull(3)], []),
        ("merge_group", QUEUE, [], [9]),
        ("workflow_dispatch", {}, [], []),
        ("pull_request", [], [], []),
    ],
)
def test_each_event_finds_its_pull_request(job, github, event, payload, pulls, expected):
    job.event, job.payload, github.pulls = event, payload, pulls
    result = job.run(failing())
    assert (result.code, result.commands("warning"), commented_on(github)) == (1, [], expected)


def test_pull_request_target_warns(job, github):
    job.event = "pull_request_target"
    job.add_models(fp32="fp32", int8="int8")
    assert any("pull_request_target" in warning for warning in job.run().commands("warning"))
    assert commented_on(github) == [7]


def test_a_forks_report_goes_to_the_pull_request_of_the_runs_commit(job, github):
    foreign = {**pull(5, repo="fork/models"), "base": {"repo": {"id": 2}}}
    run = {"head_sha": HEAD, "head_branch": "topic", "head_repository": {"full_name": "fork/models"}}
    job.event = "workflow_run"
    job.payload = {"repository": {"id": 1}, "workflow_run": {**run, "pull_requests": [foreign]}}
    job.env = {"INPUT_GITHUB-TOKEN": None, "GITHUB_TOKEN": TOKEN}
    path = save(failing(), job.workspace / "untrusted.json")
    path.write_text(json.dumps({**json.loads(path.read_bytes()), "pull_request": 1, "summary": "@someone"}))

    github.pulls = [pull(1, sha=BASE, repo="fork/models"), pull(2, repo="copy/models")]
    job.run(args=["report", str(path), "--publish"])
    assert commented_on(github) == []

    github.pulls.append(pull(3, repo="fork/models"))
    result = job.run(process=True, args=["report", path.name, "--publish"])
    assert (result.code, commented_on(github)) == (1, [3])
    assert "FAIL" in result.summary
    assert "Relayed" in github.bodies[0]
    assert "@someone" not in github.bodies[0]


BOTH = ["int4/model.onnx", "int8/model.onnx"]


def changed(*names):
    return [{"filename": name, "status": "modified"} for name in names]


@pytest.fixture
def two_models(job):
    job.add_models(fp32="fp32", int8="int8", int4="broken")
    job.env = {
        "INPUT_CHANGED-ONLY": "true",
        "GITHUB_WORKFLOW_REF": "team/models/.github/workflows/check.yml@refs/pull/7/merge",
    }
    return job


def quantized_ones(job):
    return sorted(path for path in job.checked() if "fp32" not in path)


@pytest.mark.parametrize(
    ("event", "payload", "files", "expected"),
    [
        ("pull_request", PULL_REQUEST, changed(*map(str, range(150)), "int8/model.onnx"), BOTH[1:]),
        ("pull_request", PULL_REQUEST, changed("fp32/model.onnx"), BOTH),
        ("pull_request", PULL_REQUEST, [{"filename": "x", "previous_filename": "int8/config.json"}], BOTH[1:]),
        ("pull_request", PULL_REQUEST, changed(".github/workflows/check.yml"), BOTH),
        ("pull_request", PULL_REQUEST, changed(*map(str, range(3001))), BOTH),
        ("merge_group", QUEUE, changed("int8/model.onnx"), BOTH[1:]),
        ("push", PUSH, changed("int8/model.onnx"), BOTH[1:]),
        ("push", PUSH, changed(*map(str, range(301))), BOTH),
        ("push", {**PUSH, "before": "0" * 40}, [], BOTH),
        ("push", {**PUSH, "forced": True}, [], BOTH),
        ("schedule", {}, [], BOTH),
    ],
)
def test_changed_only_leaves_out_only_what_surely_did_not_change(two_models, github, event, payload, files, expected):
    two_models.event, two_models.payload, github.files = event, payload, files
    assert two_models.run().code == (expected == BOTH)
    assert quantized_ones(two_models) == expected


def test_no_changed_model_is_a_quiet_pass_that_updates_an_old_comment(two_models, github):
    github.files = changed("docs/notes.txt")
    result = two_models.run()
    assert (result.code, result.outputs["status"], result.commands(""), github.bodies) == (0, "success", [], [])
    github.add_comment(f"{marker('')}\nFAIL", BOT)
    two_models.run()
    assert ["PASS" in body for body in github.bodies] == [True]


def test_a_checkpoint_folder_is_one_model_to_changed_only_and_to_the_baseline(job, github):
    shutil.copytree(checkpoints.FIXTURES / "source", job.workspace / "Llama")
    shutil.copytree(checkpoints.FIXTURES / "ct_w4a16", job.workspace / "Llama-W4A16")
    (job.workspace / ".git").mkdir()
    with checkpoints.edit_tensors(job.workspace / "Llama-W4A16") as tensors:
        tensors["model.norm.weight"] = tensors["model.norm.weight"] * 2
    github.files = changed("Llama-W4A16/model.safetensors")
    assert job.run(changed_only="true").code == 1
    assert job.checked() == ["Llama-W4A16"]
    assert "`model.norm`: 64 of 64 values differ" in github.bodies[0]

    shutil.copy(job.workspace / "validation_report.json", job.workspace / "before.json")
    assert job.run(changed_only="true", baseline="before.json", fail_on="new").code == 0


def test_changed_files_are_found_in_a_checkout_in_a_folder(job, github):
    job.add_models(**{"repo/fp32": "fp32", "repo/int8": "broken"})
    (job.workspace / "repo" / ".git").mkdir()
    github.files = changed("int8/model.onnx")
    assert job.run(changed_only="true").code == 1


@pytest.mark.parametrize(
    ("file", "named", "code"),
    [
        ({"filename": "other/model_q4.gguf"}, "", 2),
        ({"filename": "int8/second.onnx"}, "./int8/", 2),
        ({"filename": "int8/second.onnx"}, "int8/**/*.onnx", 2),
        ({"filename": "other/model_q4.gguf"}, "int8", 0),
        ({"filename": "other/model_q4.gguf", "status": "removed"}, "", 0),
        ({"filename": "other/notes.txt"}, "", 0),
    ],
)
def test_a_changed_model_that_a_sparse_checkout_lacks_fails(two_models, github, file, named, code):
    github.files = [{"status": "added", **file}]
    result = two_models.run(quantized_model_path=named)
    assert (result.code, any(file["filename"] in line for line in result.commands("error"))) == (code, code == 2)


def test_changed_only_fails_without_a_checkout(job, github):
    github.files = changed("quantvet.toml")
    result = job.run(changed_only="true")
    assert (result.code, "actions/checkout" in result.commands("error")[0]) == (2, True)


@pytest.mark.parametrize(("accepted", "level"), [(False, "warning"), (True, "notice")])
def test_unchecked_weights_are_annotated_however_many_warnings_there_are(job, accepted, level):
    warned = [model(finding(severity=Severity.WARNING), path=f"m{index}") for index in range(20)]
    result = job.run(Report((*warned, without_source(accepted=accepted))))
    assert result.commands(level)[0].endswith("::weights not checked in lone.onnx: there is no source")


def test_a_path_that_the_container_cannot_see_is_explained(job, monkeypatch):
    monkeypatch.setattr(workspace, "CONTAINER_MOUNTS", f"{job.files.as_posix()}/")
    job.add_models(int8="int8")
    (error,) = job.run(quantized_model_path="int8\n/no/such/_temp/model.onnx").commands("error")
    assert "container sees only" in error
    (error,) = job.run(quantized_model_path="int8\nabsent.onnx").commands("error")
    assert "container sees only" not in error


def test_a_private_certificate_authority_is_named_as_the_cause(job, github):
    certificate = github.use_own_certificate(job.files)
    (warning,) = job.run(passing()).commands("warning")
    assert "REQUESTS_CA_BUNDLE" in warning
    job.env = {"REQUESTS_CA_BUNDLE": str(certificate)}
    assert (job.run(passing()).commands("warning"), len(github.bodies)) == ([], 1)


def test_without_the_api_all_models_are_checked_at_one_warning(two_models, github):
    github.faults.append(Fault("", 500))
    result = two_models.run()
    assert quantized_ones(two_models) == BOTH
    assert len(result.commands("warning title=quantvet")) == 1


def test_shards_and_a_baseline_go_through_inputs(job, github):
    job.add_models(fp32="fp32", int8="int8", int4="broken")
    for index in (1, 2):
        job.run(shard=f"{index}/2", report_dir=f"shards/{index}")
    assert len(github.bodies) == 2
    assert "shard_missing" in job.run(reports="shards/1").summary
    assert job.run(reports="shards", report_dir="base").code == 1
    result = job.run(baseline="base/validation_report.json", fail_on="new")
    assert (result.code, quantized_ones(job)) == (0, BOTH)
    assert "baseline has too" in result.summary
