"""Fixtures for the folders whose tests start workers of their own. Their conftest.py imports these."""

import logging
import os

import processes
import pytest
from audit import Audit
from coordination import PATIENCE
from workers import PACKAGES, TOKEN, Worker, address_of, long_lived

import stoker

__all__ = ["audit", "connect", "load", "patch_receiver", "pod", "serve", "token_and_log"]


@pytest.fixture(autouse=True)
def token_and_log(monkeypatch, caplog):
    monkeypatch.setenv("STOKER_TOKEN", TOKEN)
    caplog.set_level(logging.INFO, "stoker")


@pytest.fixture
def serve(closing, tmp_path):
    """Start a `Worker`, which is killed when the test ends. It does not wait, so several start at once."""
    return lambda *flags, **options: closing(Worker(tmp_path, *flags, **options))


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    """A `tcp://` worker for the tests of one file that do it no harm."""
    with long_lived(tmp_path_factory.mktemp("pod"), "--metrics-port", 0) as worker:
        worker.wait_for("ready")
        yield worker


@pytest.fixture
def patch_receiver(monkeypatch, tmp_path):
    """Have the receiver that starts next run this code first."""

    def patch(code):
        processes.write_files(tmp_path / "receiver", {"sitecustomize.py": code})
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "receiver"), *PACKAGES]))

    return patch


@pytest.fixture
def connect(closing):
    """`stoker.connect` to workers, or to anything else that has their `address`."""

    def build(*workers, timeout=PATIENCE, **options):
        return closing(stoker.connect(address_of(*workers), timeout=timeout, **options))

    return build


@pytest.fixture
def load(closing):
    """`stoker.Loader` with its own defaults, closed when the test ends."""
    return lambda *args, **options: closing(stoker.Loader(*args, **options))


@pytest.fixture
def audit(closing):
    return lambda *args, **options: closing(Audit(*args, **options))
