import pytest


@pytest.fixture(autouse=True)
def in_a_workspace(tmp_path, monkeypatch):
    """Work in an empty folder that has room beside it."""
    (tmp_path / "repo").mkdir()
    monkeypatch.chdir(tmp_path / "repo")
