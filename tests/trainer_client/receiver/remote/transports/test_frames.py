"""The trainer's end of a data connection, against libzmq at the other."""

import contextlib
import os
import random
import select
import socket

import pytest
import scheduler_simulation as simulation
import zmq
from coordination import PATIENCE

from stoker.receiver.remote.transports import zmtp
from stoker.receiver.remote.transports.frames import UNANNOUNCED, Arrived, Frames
from stoker.receiver.remote.transports.transfer import Transfer, row_stretches
from stoker.receiver.remote.transports.zmq_reader import ZmqDataReader
from stoker_protocol.messages.orders import Span
from stoker_protocol.messages.tasks import Layout, Slot, Task
from stoker_protocol.messages.wire import Welcome
from stoker_protocol.net import data_threads
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.system.loop import Loop
from stoker_worker.service.data_sender import DataSender

KEYS = [b"", bytes(32)]


class Ends:
    def __init__(self, closing, key, verdict=b"200"):
        context = zmq.Context()
        closing(contextlib.ExitStack()).callback(context.destroy, 0)
        self.zap, self.worker = context.socket(zmq.REP), context.socket(zmq.ROUTER)
        self.zap.bind("inproc://zeromq.zap.01")
        self.worker.plain_server, self.worker.sndhwm = True, 0
        port = self.worker.bind_to_random_port("tcp://127.0.0.1")
        self.connection = closing(zmtp.dial(Endpoint("127.0.0.1", port)))
        select.select([], [self.connection], [], PATIENCE)
        self.frames = Frames(self.connection, b"name:secret", key)
        self.steps = self.frames.steps()
        while not self.worker.poll(1):
            next(self.steps)
            if self.zap.poll(0):
                request = self.zap.recv_multipart()
                assert request[-2:] == [b"name", b"secret"]
                self.zap.send_multipart([b"1.0", request[1], verdict, b"", b"", b""])
        self.peer, _ = self.worker.recv_multipart()

    def send(self, *parts):
        self.worker.send_multipart([self.peer, *parts])

    def until(self, wanted):
        while not wanted(step := next(self.steps)):
            assert isinstance(step, Arrived) or select.select([self.connection], [], [], PATIENCE)[0]

    def read(self, transfer):
        self.frames.transfers.append(transfer)
        self.until(lambda step: isinstance(step, Arrived) and step.last)


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(("scale", "piece"), [(1, 7), (1, 300), (9_001, 70_000), (90_001, 9 << 20)])
def test_rows_land_in_their_places_and_nowhere_else(closing, key, scale, piece):
    layout = Layout(b"spec", 13 * scale, (3 * scale, 0, 10 * scale))
    task = Task(1, 0, 0, simulation.settings().recipe, Span(0, 0, 8), 2, 5, layout, Slot(0, 9), None, 0.1)
    sent, slot = random.Random(2).randbytes(layout.offsets(3)[-1]), bytearray(layout.size(8))
    ends = Ends(closing, key)
    views = [memoryview(sent)[start : start + piece] for start in range(0, len(sent), piece)]
    DataSender(ends.send, key).send(views, lambda: None)
    ends.until(lambda step: step == UNANNOUNCED)
    ends.read(Transfer(row_stretches(task, layout, memoryview(slot), padded=True)))
    expected, there, here = bytearray(len(slot)), layout.offsets(3)[2], layout.offsets(8)[2]
    expected[6 * scale : 15 * scale] = sent[: 9 * scale]
    expected[here + 20 * scale : here + 50 * scale] = sent[there : there + 30 * scale]
    assert slot == expected


def test_a_transfer_revoked_within_a_frame_is_written_no_further(closing):
    ends, first, second = Ends(closing, b""), bytearray(1 << 20), bytearray(10)
    # libzmq cannot be stopped halfway through a frame, so these come from a socket pair.
    ours, theirs = map(closing, socket.socketpair())
    ours.setblocking(False)
    ends.connection = ends.frames._connection = ours
    ends.frames.transfers.append(transfer := Transfer([memoryview(first)]))
    theirs.sendall(b"\2" + len(first).to_bytes(8) + b"a" * 50_000)
    assert next(ends.steps) == len(first) - 50_000
    assert transfer.revoke()
    for left in range(len(first) - 50_000, 0, -50_000):
        theirs.sendall(b"b" * min(left, 50_000))
        next(ends.steps)
    theirs.sendall(b"\0\12" + b"c" * 10)
    ends.read(Transfer([memoryview(second)]))
    assert (first.rstrip(b"\0"), second) == (b"a" * 50_000, b"c" * 10)


@pytest.mark.parametrize(
    ("key", "sizes"),
    [(b"", [0]), (b"", [11]), (b"", [2 << 20]), (b"", [5, 5]), (bytes(32), [5]), (bytes(32), [26])],
)
def test_a_frame_that_does_not_belong_is_refused(closing, key, sizes):
    ends = Ends(closing, key)
    ends.send(*map(bytes, sizes))
    with pytest.raises(ValueError):
        ends.read(Transfer([memoryview(bytearray(10))]))


def test_a_refused_ticket_ends_the_connection(closing):
    with pytest.raises(ConnectionError):
        Ends(closing, b"", verdict=b"400")


def test_a_hang_up_is_seen_while_nothing_is_expected(closing):
    ends = Ends(closing, b"")
    ends.zap.close(0)  # or libzmq would wait for it
    ends.worker.close(0)
    with pytest.raises(ConnectionError):
        ends.until(lambda step: False)


def test_a_dial_ignores_an_event_left_over_from_its_descriptors_last_owner(closing, monkeypatch):
    monkeypatch.setattr(data_threads, "wanted", lambda: 0)
    listener = closing(socket.create_server(("127.0.0.1", 0), backlog=0))
    closing(socket.create_connection(listener.getsockname()))  # with the backlog full, a dial has to wait
    assert select.select([listener], [], [], PATIENCE)[0]
    place, welcome = Endpoint(*listener.getsockname()), Welcome(1, "", "", "", 1, ticket=b"name:secret")
    loop, problems, inlets = Loop(), [], []
    post = loop.door()
    closing(contextlib.ExitStack()).callback(os.close, loop._wake)
    closing(loop._epoll)

    def redial():
        loop.forget(old)
        os.close(old)
        inlets.append(ZmqDataReader(loop, print, problems.append, place, welcome))
        assert inlets[0]._connection.fileno() == old

    post(redial)
    old = os.eventfd(1)  # readable in the same turn, after the post
    loop.watch(old, print)
    loop.run(lambda: bool(inlets))
    inlets[0].close()
    assert not problems
