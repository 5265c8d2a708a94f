"""`stoker top`, in a pipe and on a terminal."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import termios

import processes
import pytest
from coordination import PATIENCE, wait_until
from networks import closed_port
from rich.console import Console
from scraping import HOSTILE, HOSTILE_SHOWN, Trainer, scrape_when
from sources import SLOW, Indexed
from workers import STOKER, address_of, environment

from stoker.receiver.messages import Answer, WorkerStatus
from stoker.reporting import top_view
from stoker_protocol.messages import wire


def top(*arguments, **env):
    command = [*STOKER, "top", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=environment(env))


class Terminal(contextlib.ExitStack):
    def __init__(self, *arguments):
        super().__init__()
        self.output = b""
        self._ours, theirs = pty.openpty()
        self.callback(os.close, self._ours)
        termios.tcsetwinsize(theirs, (30, 200))
        env = environment({"TERM": "xterm", "COLUMNS": None, "LINES": None})
        self.process = subprocess.Popen([*STOKER, "top", *arguments], stdin=theirs, stdout=theirs, env=env)
        self.callback(self.process.wait)
        self.callback(self.process.kill)
        os.close(theirs)

    def wait_for(self, text):
        start = len(self.output)

        def shown():
            while text.encode() not in self.output[start:] and select.select([self._ours], [], [], 0)[0]:
                self.output += os.read(self._ours, 1 << 16)
            return text.encode() in self.output[start:]

        wait_until(shown, f"{text!r} on the screen")


@pytest.mark.long
def test_it_shows_who_waits_and_follows_the_cluster(pod, serve, connect, load, closing, monkeypatch):
    monkeypatch.setenv("STOKER_RUN", "first")
    other = serve("--metrics-port", 0)
    address = address_of(pod, other)
    cluster = connect(pod, other)
    cluster.warm(source := Indexed(10**6, delay=SLOW))
    load(source, cluster=cluster, name="idle")
    trainer = closing(Trainer(load(source, 8, cluster=cluster, name=HOSTILE, shard=(3, 4))))
    terminal = closing(Terminal(address, "--interval", "0.2"))
    for worker in pod, other:
        waited = "trainer_wait_seconds_total"
        set_up = scrape_when(worker, waited, bool, cause="workers")(waited, cause="setup")
        scrape_when(worker, waited, lambda seconds, set_up=set_up: seconds > 2 * set_up, cause="workers")
        scrape_when(worker, "trainer_seconds_total", bool, loader="idle")

    result = top(address, FORCE_COLOR="1")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.replace("\n", "").isprintable()
    rows = [re.split(r" {2,}", line) for line in result.stdout.splitlines()]
    starved, idle = [row for row in rows if row[0].endswith(f":{os.getpid()}")]
    assert (starved[1], starved[2], starved[4]) == (HOSTILE_SHOWN, "3", "workers")
    assert 50 <= int(starved[3].rstrip("%")) <= 100
    assert 0 < float(starved[5]) < 1.1 * 4 / SLOW
    assert idle[1:] == ["idle", "0", "0%", "trainer", "0.0", "0.0", "0.0", "first"]
    assert [row[2:5] for row in rows if row[0] == "Indexed"] == [["warm", "2/2", "2"]]
    assert {row[0] for row in rows if row[2:3] == ["up"]} == {pod.address, other.address}
    assert "workers: add executors" in result.stdout

    terminal.wait_for(HOSTILE_SHOWN)
    trainer.close()
    with processes.frozen(other.pid):
        terminal.wait_for(f"{other.address} does not answer")  # and not yet "has been silent for 10 s"
    terminal.wait_for("2 worker(s)")
    terminal.process.send_signal(signal.SIGINT)
    terminal.wait_for("\x1b[?1049l")  # the screen is given back
    assert terminal.process.wait(PATIENCE) == 130
    assert b"\x1b]0;title" not in terminal.output


def test_once_on_a_terminal_is_plain(pod, closing):
    terminal = closing(Terminal(pod.address, "--once"))
    terminal.wait_for("ERRORS")
    assert terminal.process.wait(PATIENCE) == 0
    assert b"\x1b" not in terminal.output


def test_it_says_what_is_wrong(pod):
    with closed_port() as endpoint:
        result = top(STOKER_ADDRESS=f"tcp://{endpoint},{pod.endpoint}", STOKER_TOKEN="x" * 32)
    assert result.returncode == 1
    assert "no worker answers" in result.stdout
    assert "nothing listens there" in result.stdout
    assert "the same STOKER_TOKEN" in result.stdout


@pytest.mark.parametrize(
    ("flags", "word"), [([], "ADDRESS"), (["tcp://a:1", "--interval", "0"], "--interval")]
)
def test_a_wrong_argument_is_named(flags, word):
    result = top(*flags)
    assert result.returncode == 2
    assert word in result.stderr.splitlines()[-1]


def plain(executors, *runs):
    """Each run has a trainer of the same name, and is given with its busy executors and its waiting."""
    loaders = [
        wire.LoaderStatus("box:1", wire.Loader("train", 0, 0, run), 1, 1, busy, waiting)
        for run, busy, waiting in runs
    ]
    status = wire.Status(0, [], False, wire.Activity(loaders, 0, 1, 2, 0, 0))
    worker = WorkerStatus("tcp://a:1", wire.Welcome(1, "0.1.0", "3.11", "pod", executors), False, status)
    return top_view.plain("a", Answer(0, [worker]))


def test_runs_of_one_name_are_apart_and_it_says_how_many_executors_would_end_the_wait():
    runs = ("small", 1, {"workers": 0.0}), ("big", 6, {"workers": 0.78})
    text = plain(8, *runs)
    rows = [line.split() for line in text.splitlines() if line.startswith("box:1")]
    assert [(row[3], row[-1]) for row in rows] == [("78%", "big"), ("0%", "small")]
    assert "about 22 more executor(s) would end the wait" in text
    assert "would end" not in plain(16, *runs) + plain(8, ("far", 8, {"network": 0.5}))


@pytest.mark.parametrize("run", ["", "box:1"])
def test_a_run_that_says_nothing_new_has_no_column(run):
    assert "RUN" not in plain(8, (run, 1, None))


def test_a_large_pool_fits_a_small_screen_with_the_worst_first():
    def status(number):
        waiting = {"workers": 0.0, "network": 0.9 * (number == 70)}
        loader = wire.LoaderStatus(f"trainer-{number}" * 9, wire.Loader("a", 0, number), 1e3, 1e9, 8, waiting)
        activity = wire.Activity([loader], 0, 1, 2, 123 * (number == 80), 0)
        welcome = wire.Welcome(1, "0.1.0", "3.11", "pod", 8)
        return WorkerStatus(
            f"tcp://10.0.0.{number}:7070", welcome, False, wire.Status(0, [], False, activity)
        )

    console = Console(width=80, color_system=None)
    with console.capture() as screen:
        console.print(top_view.view("a", Answer(0, list(map(status, range(100))), ["p"] * 9), height=24))
    text = screen.get()
    assert len(text.splitlines()) == 24
    assert re.search(r" 70 +90% +network +1,000 ", text)
    assert re.search(r"^\S*:7070 .* 123 ", text, re.MULTILINE)  # an address that is cut keeps its end
    hidden = [int(count) for count in re.findall(r"and (\d+) more$", text, re.MULTILINE)]
    assert sum(hidden) + text.count("1,000.0") == 100 + 100
