import pytest
from file_server import OFFLINE, FileServer

from stoker_protocol.files import remote, retries


@pytest.fixture
def quick_stores(monkeypatch):
    """Small pieces and short pauses."""
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.0001)
    monkeypatch.setattr(remote, "PIECE_BYTES", 8192)
    monkeypatch.setattr(remote, "SMALL_FILE_BYTES", 0)


@pytest.fixture
def server(tmp_path, quick_stores):
    (tmp_path / "served").mkdir()
    with FileServer(tmp_path / "served") as server:
        yield server
