"""Datasets of real libraries, each in an interpreter of its own: see cases.py."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from workers import TOKEN, long_lived

pytestmark = [pytest.mark.long, pytest.mark.timeout(180)]

CASES = Path(__file__).with_name("cases.py")
QUIET = {"HF_HUB_OFFLINE": "1", "NO_ALBUMENTATIONS_UPDATE": "1", "POLARS_MAX_THREADS": "2"}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with long_lived(tmp_path_factory.mktemp("libraries"), "--memory", 4 << 30, env=QUIET) as worker:
        yield worker.address


@pytest.mark.parametrize("case", re.findall(r"^def case_(\w+)", CASES.read_text(), re.MULTILINE))
def test_it_gives_what_a_serial_run_does(case, address, tmp_path):
    pytest.importorskip("lmdb", reason="the extra `libraries` is not installed")
    env = os.environ | QUIET | {"STOKER_TOKEN": TOKEN, "HF_HOME": str(tmp_path)}
    with (tmp_path / "output").open("w") as output:
        command = [sys.executable, CASES, case, address]
        status = subprocess.call(command, cwd=tmp_path, env=env, stdout=output, stderr=output, timeout=150)
    assert status == 0, (tmp_path / "output").read_text()[-6000:]
