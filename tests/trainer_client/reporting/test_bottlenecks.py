"""Each planted cause of waiting is the one that `stats()`, the log and the terminal name."""

import itertools
import logging
import math
import os
import pty
import subprocess
import sys
import time

import numpy as np
import pytest

import stoker
from stoker.reporting import bottleneck
from stoker.reporting.bottleneck import Bottleneck, Reading


def slow(info):
    time.sleep(0.01)
    return np.zeros(20_000)


def take(loader, count, step=0.0):
    for _ in itertools.islice(loader, count):
        time.sleep(step)
    return loader.stats()


@pytest.mark.everywhere
def test_too_few_workers(load, transport):
    loader = load(stoker.Callback(slow), 8)
    assert loader.stats()["limit"] is None and loader.stats()["wait_share"] is None
    stats = take(loader, 15)
    assert stats["limit"] == "workers" and stats["wait_share"] > 0.5
    assert stats["transport"] == (os.environ.get("STOKER_TRANSPORT", "zmq") if transport == "tcp" else "shm")
    assert stats["device_wait_seconds"] == 0 <= stats["network_wait_seconds"] < stats["wait_seconds"] / 2


def test_a_slow_trainer_after_a_slow_start(load):
    loader = load(stoker.Factory(lambda: time.sleep(0.5) or range(1000)), 8, prefetch=10)
    loader.block_till_ready_async_prefetch()
    stats = take(loader, 10, step=0.03)
    assert stats["limit"] == "trainer" and stats["wait_share"] < 0.05


def test_slow_keys(load):
    keys = (time.sleep(0.004) or key for key in itertools.count())
    stats = take(load(stoker.Map(keys, int), 8), 12, step=0.005)
    assert stats["limit"] == "keys" and stats["wait_share"] > 0.25 and stats["key_seconds"] > 0.3


class SlowToUnpickle:
    def __reduce__(self):
        return load_slowly, (os.getppid(),)


def load_slowly(packed_below):
    """Executors copy an object by pickling it, which is not to be the cause."""
    time.sleep(0.01 * (os.getppid() != packed_below))
    return SlowToUnpickle()


def test_objects_that_are_slow_to_unpickle(load):
    loader = load(stoker.Callback(lambda info: SlowToUnpickle()), 4, prefetch=10)
    loader.block_till_ready_async_prefetch()
    stats = take(loader, 8, step=0.005)
    assert stats["limit"] == "unpacking" and stats["wait_share"] > 0.25 and stats["unpack_seconds"] > 0.3


def test_the_time_between_epochs_does_not_count(load):
    loader = load(stoker.Callback(slow, length=16), 2, prefetch=1)
    take(loader, 9)
    time.sleep(1)
    assert take(loader, 9)["wait_share"] > 0.8


def test_a_name_that_is_not_unicode(load):
    assert take(load(range(4), name="\udc80"), 4)["name"] == "\udc80"


def test_the_counts_survive_a_refresh_and_a_close(load):
    loader = load(stoker.Callback(slow), 8)
    before = take(loader, 4)
    loader.refresh()
    assert loader.stats()["wait_seconds"] == before["wait_seconds"] > 0
    loader.close()
    assert loader.stats()["limit"] == "workers"


def test_long_starving_is_logged_once(load, caplog, monkeypatch):
    monkeypatch.setattr(bottleneck, "_STARVED_SECONDS", 0.1)
    loader = load(stoker.Callback(slow), 8, steps=math.inf, name="thin")
    take(loader, 45)
    (line,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert "'thin'" in line and "for the workers" in line and "stoker profile" in line


@pytest.mark.parametrize(
    ("waited", "network", "device", "late", "limit"),
    [
        (0.01, 0.01, 0, 0, "trainer"),
        (0.01, 0, 0, 9, "device"),
        (0.8, 0, 0.7, 0, "device"),
        (0.8, 0.3, 0, 0, "workers"),
        (0.8, 0.75, 0, 0, "network"),
    ],
)
def test_the_verdict_follows_the_last_seconds(waited, network, device, late, limit):
    judge = Bottleneck()
    for second in range(100):  # a long past of waiting for the workers
        judge.note(Reading(second, second, 0, 0, second, 0))
    for second in range(1, 9):
        now = Reading(
            99 + second,
            99 + waited * second,
            network * second,
            device * second,
            99 + 10 * second,
            late * second,
        )
        judge.note(now)
    assert judge.verdict(now) == (limit, pytest.approx(waited))


SLOW_START = """
import os, time, stoker

def build_index():
    while not os.path.exists("seen"):
        time.sleep(0.01)
    return range(4)

with stoker.Loader(stoker.Factory(build_index), 4, workers=1, name="cold\\x1b[2J") as loader:
    print(next(iter(loader)), flush=True)
"""


def test_a_slow_start_shows_on_a_terminal(tmp_path, closing):
    (tmp_path / "train.py").write_text(SLOW_START)
    ours, theirs = pty.openpty()
    terminal = closing(open(ours, "rb", buffering=0))  # noqa: SIM115
    process = closing(
        subprocess.Popen([sys.executable, "train.py"], cwd=tmp_path, stdout=theirs, stderr=theirs)
    )
    os.close(theirs)
    shown = b""
    try:
        while b"set-up is in build_index (train.py:" not in shown:
            shown += terminal.read(4096)
    finally:
        (tmp_path / "seen").touch()
    while b"3]" not in shown:
        shown += terminal.read(4096)
    assert process.wait() == 0
    assert b"\r\x1b[K[0 1 2 3]" in shown and b"\x1b[2J" not in shown


def test_nothing_is_drawn_into_a_file(script):
    trainer = script("""
        import time
        with stoker.Loader(stoker.Factory(lambda: time.sleep(1.3) or range(4)), 4, workers=1) as loader:
            print(next(iter(loader)))
    """)
    assert trainer.output() == "[0 1 2 3]" and trainer.stderr == ""
