import pytest


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CENTERNET2_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def root(tmp_path):
    """A dataset directory. The name of `tmp_path` contains "test", which would name a split."""
    (path := tmp_path / "dataset").mkdir()
    return path
