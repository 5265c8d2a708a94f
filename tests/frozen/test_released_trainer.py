"""A trainer of the last release, taken from this repository's history, works with today's workers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from places import program, run
from workers import TOKEN, Worker, address_of

pytestmark = pytest.mark.long

COMMIT, VERSION = "72e0ca7", "0.1.0"
HERE = Path(__file__).parent
FOLDERS = ("protocol", "worker", "trainer_client")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variables under which Python imports that release."""
    folder = tmp_path_factory.mktemp("release")
    command = [program("git"), "archive", "--output", folder / "tar", COMMIT, *FOLDERS]
    if subprocess.run(command, cwd=HERE.parents[1], capture_output=True).returncode:
        pytest.skip(f"this checkout lacks commit {COMMIT}")
    run("tar", "-xf", "tar", cwd=folder)
    search_path = os.pathsep.join(str(folder / name) for name in FOLDERS)
    return os.environ | {"PYTHONPATH": search_path, "STOKER_TOKEN": TOKEN}


@pytest.mark.parametrize(("listen", "part"), [("tcp", "loaders"), ("ipc", "loaders"), ("tcp", "tools")])
def test_it_gets_the_batches_that_it_makes_by_itself(released, closing, tmp_path, listen, part):
    workers = [closing(Worker(tmp_path, listen=listen)) for _ in range(2 if part == "tools" else 1)]
    result = run(sys.executable, HERE / "released_trainer.py", address_of(*workers), part, env=released)
    assert result.stdout.split() == [VERSION]
    if part == "loaders":  # that release knows set-up's progress by these words
        assert "set-up is in slow_set_up" in result.stderr
    assert not any(worker.events("internal_error") for worker in workers)


def test_its_commands_show_the_worker(released, closing, tmp_path):
    worker = closing(Worker(tmp_path))
    assert "bandwidth" in run(sys.executable, "-m", "stoker", "connect", worker.address, env=released).stdout
    assert worker.address in run(sys.executable, "-m", "stoker", "top", worker.address, env=released).stdout
