import os

import pytest


@pytest.fixture(autouse=True)
def in_a_workspace(tmp_path, monkeypatch):
    """Work in an empty folder that has room beside it, and outside any hook that may be running these tests."""
    (tmp_path / "repo").mkdir()
    monkeypatch.chdir(tmp_path / "repo")
    for name in [name for name in os.environ if name.startswith(("PRE_COMMIT", "GIT_"))]:
        monkeypatch.delenv(name)
