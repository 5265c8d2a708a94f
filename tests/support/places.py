"""The main job, for the tests that run it under a launcher or on another kernel."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/image_folder.py"
IMAGES = 24
# It fails unless the loops are compiled.
MAIN_JOB = [
    sys.executable,
    "-c",
    "import runpy, stoker_protocol.system.compiled_loops as loops; assert not loops.why_missing(); "
    f"runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')",
    *("--repeat", "4", "--batch-size", "4"),
]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run(*command, **options):
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def images_and_workers(output):
    """Of each rank of the main job."""
    return [
        tuple(map(int, found)) for found in re.findall(r"images: (\d+), skipped: 0, workers: (\d+)", output)
    ]
