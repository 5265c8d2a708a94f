"""Workers behind forwards that were made by hand, idle connections, and peers of other releases."""

import contextlib
import socket
import types

import numpy as np
import pytest
import zmq
from coordination import PATIENCE, wait_until
from networks import Proxy
from oracle import assert_same, flat
from sources import Indexed
from workers import TOKEN

import stoker
from stoker.receiver.remote.transports import zmtp
from stoker.receiver.remote.transports.base import hello
from stoker_protocol.messages import wire
from stoker_protocol.net import tickets, zmq_sockets
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.system.channel import decode, encode


class Forwards(Proxy):
    """Beside the worker's listen port, any other on any port."""

    def __init__(self, worker):
        super().__init__(worker, data=False)

    def add(self, target, port=0):
        self._listeners.append(listener := socket.create_server((self.HOST, port)))
        self._run(self._acceptors, self._accept, listener, target, bytes)
        endpoint = "{}:{}".format(*listener.getsockname())
        return types.SimpleNamespace(endpoint=endpoint, address=f"tcp://{endpoint}")


@pytest.fixture
def dial(closing):
    """A connection to a worker's listen port, with the token."""
    context = zmq.Context()
    closing(contextlib.ExitStack()).callback(context.destroy, 0)

    def connected(worker):
        dealer = closing(zmq_sockets.new_socket(context, zmq.DEALER, zmq_sockets.CONTROL_FRAME))
        dealer.rcvtimeo = int(1000 * PATIENCE)
        dealer.curve_serverkey = zmq_sockets.curve_keys(TOKEN, b"worker")[0]
        dealer.curve_publickey, dealer.curve_secretkey = zmq_sockets.curve_keys(TOKEN, b"trainer")
        dealer.connect(worker.address)
        return dealer

    return connected


def test_a_second_pod_works_though_its_data_port_leads_to_the_first(pod, serve, connect, audit, closing):
    second, forwards = serve(executors=1), closing(Forwards(pod))
    for worker in (pod, second):
        forwards.add(pod.listening["data_port"], worker.listening["data_port"])
    ends = forwards.add(pod.port), forwards.add(second.port)
    cluster = connect(*ends)
    audit(cluster).until_served_by(pod, second)
    paths = {each.address: each.data_path for each in cluster._request("workers").workers}
    assert ["listen port" in paths[end.address] for end in ends] == [False, True]
    second.wait_for("trainer_left")  # the session whose ticket the first pod has seen


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.long_after_first
def test_one_forward_carries_large_batches_and_hides_them(pod, connect, load, closing, encrypt):
    forwards = closing(Forwards(pod))
    source = Indexed(6, lambda i: np.frombuffer(b"in the clear %3d" % i * 100_001, np.uint8))
    batches = list(load(source, 2, cluster=connect(forwards.add(pod.port), encrypt=encrypt)))
    assert_same(batches, list(load(source, 2, workers=0)))
    assert len(forwards.to_trainer) > 6 * 1_600_000
    assert b"in the clear" not in forwards.to_trainer


@pytest.mark.long
def test_a_silent_data_port_is_given_up_and_a_cut_forward_is_dialled_again(pod, connect, audit, closing):
    closing(socket.create_server((Proxy.HOST, pod.listening["data_port"])))
    with Forwards(pod) as forwards, connect(forwards) as cluster, audit(cluster) as run:
        run.take(5)
        forwards.cut()
        assert run.take(30) == {pod.label}


def test_a_ticket_opens_the_listen_port_once_and_only_with_its_password(pod, dial):
    control = dial(pod)
    control.send(encode([hello(encrypt=False)]))
    ticket = decode(wire.FromWorker, control.recv())[0].ticket
    name, _, password = ticket.partition(b":")

    def refused(ticket):
        (link := dial(pod)).send(tickets.DATA_LINK + ticket)
        return link.recv() == b""

    assert all(map(refused, (name, name + b":" + password[::-1], tickets.new_name() + b":" + password)))
    dial(pod).send(tickets.DATA_LINK + ticket)
    wait_until(lambda: wire.Linked() in decode(wire.FromWorker, control.recv()), "the link")
    assert refused(ticket) and refused(name + b":")


@pytest.mark.long
def test_a_worker_that_needs_its_data_port_says_so(serve, connect, closing):
    older = "from stoker_protocol.net import tickets; tickets._EITHER_PORT = b''"
    worker = serve(executors=1, files={"sitecustomize.py": older})
    with pytest.raises(
        stoker.ClusterError, match=r"data port \d+ cannot be reached.*keep that port's number"
    ):
        connect(closing(Forwards(worker)), timeout=1)


def test_both_ends_ask_for_tcp_keep_alive(closing):
    router = closing(zmq_sockets.new_socket(closing(zmq.Context()), zmq.ROUTER, 0))
    ours = closing(zmtp.dial(Endpoint("127.0.0.1", router.bind_to_random_port("tcp://127.0.0.1"))))
    assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) == router.tcp_keepalive == 1
    assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == router.tcp_keepalive_idle == 30


@pytest.mark.long
@pytest.mark.own_receiver
def test_signs_of_life_on_the_listen_port_disturb_nothing(pod, connect, load, closing, patch_receiver):
    patch_receiver("from stoker.receiver.remote.transports import zmtp; zmtp.KEEP_ALIVE_SECONDS = 0.005")
    forwards = closing(Forwards(pod))
    cluster, sessions = connect(forwards), len(pod.events("trainer_connected"))
    before = len(forwards.to_worker)
    wait_until(lambda: len(forwards.to_worker) > before + 2000, "more than pings would send")
    assert flat(load(Indexed(2), cluster=cluster)) == [0, 1]
    assert len(pod.events("trainer_connected")) == sessions


def test_a_greeting_of_another_protocol_is_refused_with_the_workers_release(pod, dial):
    (stranger := dial(pod)).send(encode([["Greeting", {"release": "9.0"}]]))
    (refusal,) = decode(wire.FromWorker, stranger.recv())
    assert refusal.kind == "mismatch"
    assert f"runs Stoker {stoker.__version__}" in refusal.reason


@pytest.mark.parametrize("executors", [1, "many"], ids=["readable", "unreadable"])
@pytest.mark.long
def test_a_welcome_of_another_protocol_is_refused_with_both_releases(serve, connect, executors):
    newer = f"""
        import sys
        if "worker" in sys.orig_argv:
            from stoker_protocol.messages.wire import Welcome
            from stoker_worker.service.worker_state import WorkerState

            WorkerState.answer = lambda *_: Welcome(7, "9.0", "3.11", "name", {executors!r})
    """
    with pytest.raises(stoker.ClusterError, match=rf"cannot be used.*Stoker 9\.0.*{stoker.__version__}"):
        connect(serve(executors=1, files={"sitecustomize.py": newer}))
