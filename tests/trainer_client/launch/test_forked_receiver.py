"""What a receiver that is a fork of the trainer must not keep of it, or change in it."""

import collections
import fcntl
import mmap
import os
import signal
import subprocess
import sys
from gc import freeze
from pathlib import Path

import psutil
import pytest

import stoker


def test_it_holds_no_lock_of_a_mapped_file_and_ignores_broken_pipes(load, tmp_path):
    (path := tmp_path / "mapped").write_bytes(bytes(4096))
    before = signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0):
            fcntl.flock(file, fcntl.LOCK_EX)
            loader = load(range(4), 2, workers=1, start="spawn")
            next(iter(loader))
    finally:
        signal.signal(signal.SIGPIPE, before)
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    (receiver,) = [each for each in psutil.Process().children() if each.name() == "stoker-receiver"]
    ignored = Path(f"/proc/{receiver.pid}/status").read_text().partition("SigIgn:")[2].split()[0]
    assert int(ignored, 16) >> (signal.SIGPIPE - 1) & 1


def test_a_class_from_a_set_up_that_freezes_the_collector_comes_by_value(load):
    def build():
        pair = collections.namedtuple("pair", "number")
        freeze()
        return [pair(number) for number in range(2)]

    assert next(iter(load(stoker.Factory(build), 2, workers=1))).number.tolist() == [0, 1]


@pytest.mark.long
def test_the_import_changes_no_variable():
    code = "import os; before = dict(os.environ); import stoker; stoker.Loader; assert os.environ == before"
    subprocess.run([sys.executable, "-c", code], env={"PATH": os.environ["PATH"]}, check=True)
