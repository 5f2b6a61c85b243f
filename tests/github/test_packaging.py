"""The files that put the Action on a runner."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.cli import write

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(os.name != "posix", reason="runs bash")


def test_the_pins_satisfy_the_project_with_every_extra_but_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("run", "gguf", "hub"))
    pins = dict(line.split("==") for line in (ROOT / "requirements.txt").read_text().splitlines() if line[0] != "#")
    for needed in map(Requirement, sum(extras, project["dependencies"])):
        assert pins[canonicalize_name(needed.name)] in needed.specifier
    assert "torch" not in pins


@pytest.mark.parametrize(
    ("system", "pins"), [("Linux X64", "--constraint=requirements.txt"), ("macOS X64", "--prefer-binary")]
)
def test_the_composite_action_installs_with_the_python_that_it_was_given(tmp_path, system, pins):
    """The stand-in for Python notes its calls. On Linux it cannot start without its library, like the real one."""
    python = tmp_path / "tool" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text(f"""#!/bin/bash
        [[ $RUNNER_OS != Linux || $LD_LIBRARY_PATH = {tmp_path}/tool/lib:/theirs ]] || exit 127
        echo "$*" >> {tmp_path}/calls
        if [ "$3" = venv ]; then mkdir -p "$4/bin"; cp "$0" "$4/bin"; fi
    """)
    python.chmod(0o755)
    _, install, check = yaml.safe_load((ROOT / "composite" / "action.yml").read_text())["runs"]["steps"]
    env = dict(zip(("RUNNER_OS", "RUNNER_ARCH"), system.split(), strict=True))
    env |= {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": "/theirs", "PYTHON": python, "RUNNER_TEMP": tmp_path}
    env |= {"GITHUB_ACTION_PATH": ROOT / "composite", "GITHUB_OUTPUT": tmp_path / "output"}
    subprocess.run(["bash", "-ec", install["run"]], env=env, check=True)

    outputs = dict(line.split("=") for line in (tmp_path / "output").read_text().splitlines())
    for name in ("PYTHON", "LD_LIBRARY_PATH"):
        env[name] = outputs.get(check["env"][name].removeprefix("${{ steps.install.outputs.").removesuffix(" }}"), "")
    subprocess.run(["bash", "-ec", check["run"]], env=env, check=True)
    _, pip, entrypoint = (tmp_path / "calls").read_text().splitlines()
    assert pip.endswith(f"{pins} .[run,gguf,hub]")
    assert entrypoint.endswith("entrypoint.py")


def published_files(root):
    return [root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/workflows/*.yml")]


def named_refs(root):
    texts = (path.read_text("utf-8") for path in published_files(root))
    return {ref for text in texts for ref in re.findall(r"(?:/quantvet(?:/composite)?@|rev: )([a-z][\w.]*)", text)}


def test_what_people_copy_names_one_ref_that_exists():
    """That is the branch, until a release has put its own tag there."""
    newest = re.search(r"(?m)^## ([0-9.]+)$", (ROOT / "CHANGELOG.md").read_text("utf-8"))
    assert named_refs(ROOT) == {f"v{newest[1]}" if newest else "main"}


@pytest.mark.skipif(sys.platform != "linux", reason="releases are made on Linux, with its sed")
def test_a_release_names_its_image_and_lies_where_autoupdate_finds_it(tmp_path):
    upstream, user = tmp_path / "upstream", tmp_path / "user"

    def run(*words, cwd=upstream):
        env = os.environ | {"PRE_COMMIT_HOME": str(tmp_path / "cache")}
        return subprocess.check_output(words, cwd=cwd, env=env, text=True)

    for path in (*published_files(ROOT), ROOT / "action.yml", ROOT / ".pre-commit-hooks.yaml"):
        write(upstream / path.relative_to(ROOT), path.read_bytes())
    write(upstream / "CHANGELOG.md", "## Unreleased\n")
    run("git", "init", "--quiet", "--initial-branch", "main")
    run("git", "add", ".")
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "--message", "Start")
    run("bash", ROOT / "scripts" / "tag-release.sh", "v1.2.3", "example.invalid/team/quantvet@sha256:12")
    images = [yaml.safe_load(run("git", "show", f"{ref}:action.yml"))["runs"]["image"] for ref in ("v1.2.3", "main")]
    assert images == ["docker://example.invalid/team/quantvet@sha256:12", "Dockerfile"]
    assert (named_refs(upstream), (upstream / "CHANGELOG.md").read_text()) == ({"v1.2.3"}, "## 1.2.3\n")

    repos = [{"repo": str(upstream), "rev": "main", "hooks": [{"id": "quantvet"}]}]
    config = write(user / ".pre-commit-config.yaml", yaml.safe_dump({"repos": repos}))
    run("git", "init", "--quiet", cwd=user)
    run(sys.executable, "-m", "pre_commit", "autoupdate", cwd=user)
    assert "rev: v1.2.3" in config.read_text()
