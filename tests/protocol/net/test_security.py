"""Promise 7: tokens, what the wire shows and lets through, and strangers at the ports."""

import contextlib
import os
import pickle
import random
import socket
import stat
import struct
import time
from pathlib import PurePosixPath

import numpy as np
import processes
import psutil
import pytest
from coordination import PATIENCE
from networks import Proxy
from oracle import assert_same, flat
from sources import Indexed, row
from workers import TOKEN

import stoker

pytestmark = pytest.mark.of_the_transport

OTHER = "another-token-of-sound-length"
PLAIN = b"sixteen byte tag"


@pytest.mark.parametrize(
    "token", [None, "", "x" * 19, f"{OTHER},short"], ids=["none", "empty", "short", "second"]
)
@pytest.mark.long_after_first
@pytest.mark.not_ucx
def test_no_tcp_listener_starts_without_a_sound_token(serve, token):
    worker = serve(env={"STOKER_TOKEN": token})
    assert worker.wait() != 0
    assert "STOKER_TOKEN" in worker.log
    assert "Traceback" not in worker.log
    assert not worker.events("listening")


def test_a_wrong_token_is_an_auth_error_long_before_the_timeout(pod, connect, load, monkeypatch):
    began, admitted = time.monotonic(), pod.events("trainer_connected")
    with pytest.raises(stoker.AuthError) as caught:
        connect(pod, token=OTHER, timeout=50)
    assert pod.endpoint in str(caught.value)
    assert OTHER not in str(caught.value)
    monkeypatch.setenv("STOKER_TOKEN", OTHER)
    loader = load(Indexed(2), cluster=pod.address)
    with pytest.raises(stoker.AuthError):
        list(loader)
    assert time.monotonic() - began < PATIENCE
    assert pod.events("trainer_connected") == admitted


@pytest.mark.parametrize(
    "setting", [{}, {"STOKER_TOKEN": "short"}, {"STOKER_TOKEN_FILE": "/no/such/file"}], ids=str
)
@pytest.mark.not_ucx
def test_a_trainer_without_a_sound_token_is_told_where_to_put_one(pod, connect, monkeypatch, setting):
    monkeypatch.delenv("STOKER_TOKEN")
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(stoker.AuthError, match="STOKER_TOKEN"):
        connect(pod)


def test_a_rotation_never_locks_a_trainer_out(serve, connect, audit, monkeypatch, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(f"{OTHER}\n{TOKEN}\n")
    before, after = serve(), serve(env={"STOKER_TOKEN": OTHER})
    during = serve(env={"STOKER_TOKEN": None, "STOKER_TOKEN_FILE": str(tokens)})
    for token in (TOKEN, OTHER):
        assert len(connect(during, token=token).workers()) == 1
    with pytest.raises(stoker.AuthError):
        connect(after)
    monkeypatch.delenv("STOKER_TOKEN")
    monkeypatch.setenv("STOKER_TOKEN_FILE", str(tokens))
    audit(connect(before, after)).until_served_by(before, after)
    assert len(connect(after, token=f"{TOKEN},{OTHER}").workers()) == 1


@pytest.mark.not_ucx
def test_an_ipc_socket_without_a_token_is_for_its_owner_alone(serve, connect, monkeypatch):
    worker = serve(listen="ipc")
    assert stat.S_IMODE(os.stat(worker.endpoint).st_mode) == 0o600
    monkeypatch.delenv("STOKER_TOKEN")
    assert len(connect(worker).workers()) == 1


def test_the_token_reaches_neither_jobs_nor_logs(pod, load, caplog):
    source = Indexed(1, lambda _: repr(dict(os.environ)))
    (variables,) = load(source, None, cluster=pod.address)
    assert "WORKER_LABEL" in variables
    assert "STOKER_TOKEN" not in variables
    assert TOKEN not in variables + pod.log + caplog.text


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.not_ucx
def test_the_wire_never_shows_token_or_source_and_shows_batches_only_in_the_clear(
    pod, connect, load, closing, encrypt
):
    proxy = closing(Proxy(pod))
    tag = PLAIN + bytes([encrypt]) * 16
    source = Indexed(12, lambda _: np.frombuffer(tag * 4096, np.uint8))
    batches = list(load(source, 4, cluster=connect(proxy, encrypt=encrypt)))
    assert_same(batches, list(load(source, 4, workers=0)))
    assert len(proxy.to_trainer) > 12 * 32 * 4096
    assert (PLAIN in proxy.to_trainer) == (not encrypt)
    assert PLAIN not in proxy.to_worker
    assert TOKEN.encode() not in proxy.to_worker + proxy.to_trainer


@pytest.mark.not_ucx
def test_under_encryption_a_changed_byte_never_reaches_the_trainer(pod, connect, audit, closing):
    def flip(chunk):
        if flipped or len(proxy.to_trainer) < 500_000 or len(chunk) < 4096:
            return chunk
        flipped.append(middle := len(chunk) // 2)
        return chunk[:middle] + bytes([chunk[middle] ^ 1]) + chunk[middle + 1 :]

    flipped = []
    proxy = closing(Proxy(pod, flip))
    audit(connect(proxy, encrypt=True)).take(60)
    assert flipped


@pytest.mark.not_ucx
def test_in_the_clear_a_changed_pickle_is_never_loaded(pod, connect, load, closing):
    def forge(chunk):
        if forged or b"genuine" not in chunk:
            return chunk
        forged.append(chunk)
        return chunk.replace(b"genuine", b"forgery")

    forged = []
    source = Indexed(16, lambda i: (row(i), PurePosixPath(f"genuine-{i}" + "x" * 20_000)))
    batches = list(load(source, 4, cluster=connect(closing(Proxy(pod, forge)))))
    assert forged
    assert_same(batches, list(load(source, 4, workers=0)))


@pytest.mark.ucx
@pytest.mark.own_receiver
def test_once_a_link_is_made_nobody_can_connect_to_ucx(pod, audit):
    run = audit(pod.address)
    run.take()
    own = {pod.port, pod.listening["data_port"], pod.listening["metrics_port"]}
    for pid in (pod.pid, *processes.receivers()):
        listeners = [each.laddr for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]
        opened_by_ucx = [address for address in listeners if address.port not in own]
        assert opened_by_ucx
        for address in opened_by_ucx:
            with pytest.raises((TimeoutError, ConnectionRefusedError)):
                socket.create_connection(tuple(address), 0.3).close()
    run.take(20)


@pytest.mark.ucx
def test_a_pickle_that_changes_on_its_way_over_ucx_is_never_loaded(serve, load):
    forger = """
        import os, sys
        if "worker" in sys.orig_argv:
            from stoker_protocol.net.ucx.link import UcxLink

            def forge(link, view, send=UcxLink.send):
                if (at := bytes(view).find(b"genuine")) >= 0 and not os.path.exists("forged"):
                    os.mkdir("forged")
                    view[at : at + 7] = b"forgery"
                send(link, view)

            UcxLink.send = forge
    """
    worker = serve(files={"sitecustomize.py": forger})
    source = Indexed(16, lambda i: (row(i), PurePosixPath(f"genuine-{i}" + "x" * 20_000)))
    assert_same(list(load(source, 4, cluster=worker.address)), list(load(source, 4, workers=0)))
    assert (worker.folder / "forged").exists()


def zmtp_greeting(mechanism):
    return b"\xff" + bytes(8) + b"\x7f\x03\x01" + mechanism.ljust(52, b"\0")


def nonsense(mark):
    """What a stranger might send. The pickle would create the file `mark`."""

    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(mark),)

    rng, flood, payload = random.Random(0), bytes(64 << 20), pickle.dumps(Touch())
    ready = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    yield from (b"", b"\xff", b"GET / HTTP/1.1\r\nHost: ", payload)
    yield from (rng.randbytes(rng.choice([3, 16, 32, 64, 1000, 70_000])) for _ in range(20))
    for header in ("<I", ">I", "<Q", ">Q"):
        yield struct.pack(header, len(payload)) + payload
        yield struct.pack(header, 2**31 - 1) + flood
    yield b"GET /" + b"a" * len(flood)
    yield zmtp_greeting(b"CURVE")[:30]
    yield zmtp_greeting(b"CURVE") + b"\x04\xc8\x05HELLO" + rng.randbytes(194)
    yield zmtp_greeting(b"CURVE") + b"\x06" + struct.pack(">Q", 2**40) + flood
    yield zmtp_greeting(b"NULL") + ready + bytes([0, len(payload)]) + payload
    yield zmtp_greeting(b"NULL") + ready + (b"\x03" + struct.pack(">Q", 1 << 20) + bytes(1 << 20)) * 64


@pytest.mark.parametrize("port", ["listen", "data_port", "metrics_port", "ipc"])
@pytest.mark.long
def test_nonsense_at_a_port_costs_no_memory_runs_nothing_and_disturbs_nobody(
    serve, audit, load, closing, tmp_path, port
):
    def dial():
        if port == "ipc":
            stranger = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            stranger.connect(worker.endpoint)
            return stranger
        return socket.create_connection(("127.0.0.1", worker.listening.get(port, worker.port)))

    worker = serve(listen="ipc") if port == "ipc" else serve("--metrics-port", 0)
    run = audit(worker.address, prefetch=2)
    run.take()
    peak = worker.peak_memory()
    for _ in range(20):
        closing(dial())  # these say nothing at all
    for message in nonsense(tmp_path / "unpickled"):
        with dial() as stranger, contextlib.suppress(ConnectionError, TimeoutError):
            stranger.settimeout(0.2)
            for start in range(0, len(message), 100_000):
                stranger.sendall(message[start : start + 100_000])
        run.take()
    assert worker.peak_memory() - peak < 24 << 20
    assert not (tmp_path / "unpickled").exists()
    run.close()
    assert flat(load(Indexed(3), cluster=worker.address)) == [0, 1, 2]
    assert port == "ipc" or worker.status("/healthz") == 200
    assert "Traceback" not in worker.log
