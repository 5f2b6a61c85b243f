import importlib
import os
import socket
import sys
import tempfile
from collections import Counter

import pytest

from tests.support import models, tools

# What a workflow, a hook or a developer's shell sets, and a new user would not have.
FOREIGN_VARIABLES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "GITHUB_", "GH_", "INPUT_", "GIT_", "PRE_COMMIT")
MISSING = "is not installed"


def pytest_addoption(parser):
    parser.addoption("--require-tools", action="store_true", help="fail, and do not skip, a test that lacks its tool")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(tool): see tests/support/tools.py")
    for name in [name for name in os.environ if name.startswith(FOREIGN_VARIABLES)]:
        del os.environ[name]

    # The Hub's client reads these when it is imported. Unless a test starts a stand-in, its requests are refused.
    refusing, home = socket.socket(), tempfile.TemporaryDirectory()
    refusing.bind(("127.0.0.1", 0))
    config.add_cleanup(refusing.close)
    config.add_cleanup(home.cleanup)
    address = f"http://127.0.0.1:{refusing.getsockname()[1]}"
    os.environ.update(HF_HOME=home.name, HF_ENDPOINT=address, GITHUB_API_URL=address)
    if constants := sys.modules.get("huggingface_hub.constants"):  # a plugin or a conftest.py came first
        importlib.reload(constants)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        (tool,) = mark.args
        if not tools.INSTALLED[tool]:
            give_up = pytest.fail if item.config.getoption("--require-tools") else pytest.skip
            give_up(f"{tool} {MISSING}")


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in sorted(reasons.items()):
        remedy = "; .ci/run installs it" if reason.endswith(MISSING) else ""
        terminalreporter.line(f"{count} skipped: {reason.removeprefix('Skipped: ')}{remedy}", yellow=True)


@pytest.fixture(autouse=True)
def close_opened_models():
    """A file left to the garbage collector would raise its ResourceWarning in some later test."""
    with models.OPENED:
        yield


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client reads its settings on import, so they are set there for this process and as variables for others."""
    # Not at the top: pytest_configure has to set the variables first.
    from huggingface_hub import constants

    from tests.support.hub_stand_in import HubStandIn

    stand_in = HubStandIn()
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setenv("HF_ENDPOINT", stand_in.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    settings = {
        "ENDPOINT": stand_in.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": stand_in.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "home/hub"),
        "HF_TOKEN_PATH": str(tmp_path / "home/token"),
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("validator.plan.hub.requests.WAITS", (0.001,) * 5)
    yield stand_in
    stand_in.close()
