"""`stoker.split` on the real libraries, each in an interpreter of its own: see split_cases.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from workers import TOKEN, long_lived

pytestmark = [pytest.mark.long, pytest.mark.timeout(180)]

CASES = Path(__file__).with_name("split_cases.py")


@pytest.mark.parametrize("library", ["datasets", "webdataset"])
def test_each_sample_comes_once(library, tmp_path):
    pytest.importorskip("lmdb", reason="the extra `libraries` is not installed")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    env = os.environ | offline | {"STOKER_TOKEN": TOKEN}
    with (
        long_lived(tmp_path, "--memory", 4 << 30, executors=2, env=offline) as worker,
        (tmp_path / "output").open("w") as output,
    ):
        command = [sys.executable, CASES, library, worker.address]
        status = subprocess.call(command, cwd=tmp_path, env=env, stdout=output, stderr=output, timeout=150)
    assert status == 0, (tmp_path / "output").read_text()[-6000:]
