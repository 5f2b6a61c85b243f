import pytest
from huggingface_hub import constants

from tests.support.hub_stand_in import HubStandIn


@pytest.fixture(autouse=True)
def in_a_workspace(tmp_path, monkeypatch):
    """Work in an empty folder that has room beside it."""
    (tmp_path / "repo").mkdir()
    monkeypatch.chdir(tmp_path / "repo")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client reads its settings on import, so they are set there for this process and as variables for others."""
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
