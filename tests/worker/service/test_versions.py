"""A peer of a release that does not fit is refused by name. Future releases are today's, patched as they
start."""

import os
from pathlib import Path

import msgspec
import pytest
from processes import write_files
from workers import PACKAGES

import stoker
from stoker_protocol.messages import mismatch
from stoker_protocol.version import RELEASE

TRAINERS = {
    "protocol": ("wire.VERSIONS = [7]", "protocol 1, and the trainer has 7"),
    "Hello": ("base.platform = types.SimpleNamespace(python_version=lambda: [3, 20])", "cannot read"),
    "new message": ("wire.Inquire = lambda *_: ['Teleport']", "cannot read"),
}
WORKERS = {
    "protocol": ("version = 7", "protocol 7"),
    "Welcome": ("executors = 'many'", "Stoker"),
}


def test_what_cannot_be_read_is_named():
    def reason(*messages):
        return mismatch.refusal_of(msgspec.msgpack.encode(messages)).reason

    assert "new message 'Teleport'" in reason(["Got", 1], ["Teleport", 1])
    assert "Hello (Expected `array`, got `str`" in reason(["Hello", "one", "3.11", "name"])
    assert all("the trainer's packet" in reason(each) for each in (5, [], [5]))
    assert "Welcome (" in mismatch.complaint_about(msgspec.msgpack.encode([["Welcome"]]))


@pytest.mark.long
@pytest.mark.parametrize("listen", ["tcp", "ipc"])
@pytest.mark.parametrize("differing", TRAINERS)
def test_a_future_trainer_is_told_the_workers_release(shared_address, script, tmp_path, listen, differing):
    patch, words = TRAINERS[differing]
    imports = """import types
from stoker.receiver.remote.transports import base
from stoker_protocol.messages import wire"""
    write_files(tmp_path / "future", {"sitecustomize.py": f"{imports}\n{patch}"})
    code = f"""
        try:
            with stoker.connect({shared_address(listen)!r}, timeout=5) as cluster:
                print(cluster._request("workers").problems)
        except stoker.ClusterError as error:
            print(error)
    """
    path = [str(tmp_path / "future"), str(Path(__file__).parents[2] / "support"), *PACKAGES]
    told = script(code, PYTHONPATH=os.pathsep.join(path)).output()
    assert words in told and f"Stoker {RELEASE}" in told and "does not answer" not in told


@pytest.mark.long
@pytest.mark.parametrize("listen", ["tcp", "ipc"])
@pytest.mark.parametrize("differing", WORKERS)
def test_a_future_worker_is_refused_at_once(serve, connect, listen, differing):
    patch, words = WORKERS[differing]
    code = f"""
        import sys
        if "worker" in sys.orig_argv:
            from stoker_worker.service.worker_state import WorkerState

            def answer(self, hello, today=WorkerState.answer):
                welcome = today(self, hello)
                welcome.{patch}
                return welcome

            WorkerState.answer = answer
    """
    with pytest.raises(stoker.ClusterError, match=f"cannot be used.*{words}.*install one release"):
        connect(serve(listen=listen, files={"sitecustomize.py": code}))
