"""A worker that is frozen or killed in the middle of a transfer never writes into a slot that was reused.

Each row says which worker made it, so a late write shows even where it is of the same sample.
"""

import os
import signal
import time
from itertools import islice

import numpy as np
import pytest
from coordination import wait_until
from sources import Indexed, worker_label

pytestmark = pytest.mark.of_the_transport

WORDS = 1 << 18
BATCH = 8

# The worker signals itself with a frame under way: UCX has offered it, and the trainer has a place for it.
TRAP = """
    import os, sys, time
    if "worker" in sys.orig_argv:
        from stoker_protocol.net.ucx.link import UcxLink
        from stoker_worker.service.tcp import _Caller

        def spring():
            if os.path.exists("armed"):
                os.remove("armed")
                time.sleep(0.1)  # for the announcement to leave
                os.kill(os.getpid(), {number})

        def over_ucx(link, view, then, send=UcxLink._send):
            send(link, view, then)
            spring()

        def over_zmq(caller, frame, send=_Caller._send_frame):
            send(caller, frame)
            caller._flush()
            spring()

        UcxLink._send, _Caller._send_frame = over_ucx, over_zmq
"""

WAYS = [
    pytest.param({"STOKER_DATA_THREADS": "2"}, id="zmq in threads", marks=pytest.mark.not_ucx),
    pytest.param({"STOKER_DATA_THREADS": "2"}, id="ucx over tcp", marks=pytest.mark.ucx),
    pytest.param({"UCX_TLS": "sm"}, id="ucx over shared memory", marks=pytest.mark.ucx),
]


def signed(index):
    return np.full(WORDS, index << 12 | worker_label(), np.int64)


class Kept:
    """Holds on to batches, and to what they were on delivery."""

    def __init__(self, loader):
        self.loader, self.batches = loader, []
        self.begin()

    def begin(self):
        self.numbered = enumerate(self.loader)

    def take(self, count=1, keep=True):
        labels = set()
        for number, batch in islice(self.numbered, count):
            signatures = batch[:, :1].copy()
            assert (batch == signatures).all()
            assert (signatures >> 12).ravel().tolist() == list(range(number * BATCH, (number + 1) * BATCH))
            labels.update((signatures & 0xFFF).ravel().tolist())
            self.batches += [(batch, signatures)] * keep
        return labels

    def until_served_by(self, worker):
        wait_until(lambda: worker.label in self.take(keep=False), f"a batch from worker {worker.label}")

    def assert_untouched(self):
        assert all((batch == signatures).all() for batch, signatures in self.batches)


@pytest.fixture(params=WAYS)
def caught(request, serve, connect, load, monkeypatch, patch_receiver):
    """Starts two workers and a loader, and returns once the first has had its signal."""
    for name, value in request.param.items():
        monkeypatch.setenv(name, value)

    def start(number, lost_seconds=20):
        patch_receiver(f"""
            from stoker.receiver.remote import remote_worker, router
            remote_worker.LOST_SECONDS, router.BENCH_SECONDS = {lost_seconds}, 0
        """)
        victim, steady = serve(files={"sitecustomize.py": TRAP.format(number=int(number))}), serve()
        kept = Kept(load(Indexed(10**6, signed, 0.002), BATCH, cluster=connect(victim, steady), prefetch=3))
        kept.until_served_by(victim)
        kept.until_served_by(steady)
        (victim.folder / "armed").touch()
        return victim, steady, kept

    return start


def sprung(victim):
    return not (victim.folder / "armed").exists()


@pytest.mark.parametrize("then", ["the task goes elsewhere", "a new epoch takes the slots"])
@pytest.mark.long
def test_a_worker_that_thaws_writes_into_no_batch(caught, then):
    victim, _, kept = caught(signal.SIGSTOP)
    if then == "a new epoch takes the slots":
        while not sprung(victim):
            kept.begin()
            kept.take(keep=False)
            time.sleep(0.3)  # nothing is taken meanwhile, so that no other worker is given the task
        kept.begin()
    else:
        wait_until(lambda: kept.take() and sprung(victim), "a transfer from the victim")
    kept.take(12)
    os.kill(victim.pid, signal.SIGCONT)
    kept.until_served_by(victim)  # and so all that it sent before has come
    kept.assert_untouched()
    assert len(victim.events("trainer_connected")) == 1


def test_a_worker_that_is_killed_leaves_no_half_batch(caught):
    victim, steady, kept = caught(signal.SIGKILL)
    wait_until(lambda: kept.take() and sprung(victim), "a transfer from the victim")
    kept.take(6)
    assert kept.take(6) == {steady.label}
    kept.assert_untouched()


@pytest.mark.ucx
def test_a_frozen_worker_that_was_given_up_writes_into_no_batch(caught, caplog):
    victim, _, kept = caught(signal.SIGSTOP, lost_seconds=3)
    wait_until(lambda: kept.take(keep=False) and "has been silent" in caplog.text, "the link to be closed")
    kept.take(12)
    os.kill(victim.pid, signal.SIGCONT)
    kept.until_served_by(victim)
    kept.assert_untouched()
    assert len(victim.events("trainer_connected")) >= 2
