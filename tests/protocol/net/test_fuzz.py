"""Seeded fuzzing of all that reads bytes from another machine."""

import contextlib
import random
import tempfile
import tracemalloc

import pytest
import scheduler_simulation as simulation

from stoker_protocol.messages import wire
from stoker_protocol.messages.orders import Span
from stoker_protocol.messages.tasks import Done, Fault, Layout, Manifest, Slot, Task
from stoker_protocol.net import addresses
from stoker_protocol.shipping import job_file, job_sections
from stoker_protocol.sources import Job
from stoker_protocol.system import syscalls
from stoker_protocol.system.channel import decode, encode
from stoker_protocol.system.loop import Loop
from stoker_worker.server.core import Server
from stoker_worker.service.data_sender import DataSender
from stoker_worker.service.file_store import FileStore, Folder
from stoker_worker.service.jobs import Jobs
from stoker_worker.service.session import Session
from stoker_worker.service.worker_state import WorkerState

MANIFEST = Manifest("job", {"source": "0"}, {"a.py": "1"}, {}, {})
LAYOUT = Layout(b"spec", 13, (3, 0, 10))
TASK = Task(
    1, 0, 0, simulation.settings().recipe, Span(0, 0, 8), 2, 5, LAYOUT, Slot(4096, 9), Slot(8192, 9), 0.1
)
TO_WORKER = [
    wire.Open(0, MANIFEST, None, 1.0),
    wire.Upload(0, 6),
    wire.Chunk(0, b"abcdef"),
    wire.Run(TASK, uploads=((4096, 0),)),
    wire.Forget(0, 1),
    wire.Cancel(0),
    wire.Got(0),
    wire.Inquire(1, MANIFEST),
    wire.Close(0),
]
FROM_WORKER = [
    wire.Welcome(1, "0", "3.11", "name", 4),
    wire.About(0, Done(1, fault=Fault("raised"))),
    wire.Sending(0, Done(1, layout=LAYOUT), 10, 10, 0, b"digest"),
    wire.Ping(((0, 1, 2, 0.5),)),
]


def mutated(packet, chance):
    data = bytearray(packet)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) or 1)
        huge = chance.choice([b"\xdd", b"\xdf", b"\xdb", b"\xc6", b"\xcf", b"\xd3"]) + b"\xff" * 8
        data[at : at + chance.choice([1, 1, 1, 0, 9, len(data)])] = chance.choice(
            [chance.randbytes(1), chance.randbytes(1), b"", huge, b"\x91" * 2000]
        )
    return bytes(data)


@pytest.mark.parametrize(("union", "samples"), [(wire.ToWorker, TO_WORKER), (wire.FromWorker, FROM_WORKER)])
def test_a_damaged_packet_is_refused_before_memory_is_spent(union, samples):
    chance, refused = random.Random(0), 0
    assert decode(union, encode(samples)) == samples
    tracemalloc.start()
    try:
        for _ in range(20_000):
            try:
                decode(union, mutated(encode([chance.choice(samples)]), chance))
            except ValueError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert 10_000 < refused < 20_000


def test_a_session_that_talks_nonsense_is_dropped_and_leaves_nothing():
    chance, loop, dropped = random.Random(1), Loop(), []
    server = Server(loop, 1 << 30)
    with contextlib.closing(Jobs(loop, server, executors=1, memory=1 << 30, idle_seconds=60)) as jobs:
        host = WorkerState("name", server, jobs, 1, 1 << 30)
        for _ in range(1500):
            session = Session(host, "fuzz", lambda *_: None, lambda: None, DataSender(lambda _: None, b""))
            for message in TO_WORKER:
                packet = encode([message])
                with contextlib.suppress(ValueError):
                    for each in decode(
                        wire.ToWorker, mutated(packet, chance) if chance.random() < 0.3 else packet
                    ):
                        session.receive(each, [])
            dropped.append(session not in host.sessions)
            session.close("the test is over")
            loop.run(until=lambda: True)
        assert any(dropped) and not all(dropped)
        assert (jobs.statuses(), host.sessions, server.empty) == ([], [], True)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    files = FileStore(1 << 30, lambda: False)
    with contextlib.closing(files.folders):
        yield files


@pytest.mark.parametrize(
    "name", ["../out.py", "a/../../out.py", "{tmp}/out.py", "", "a//b.py", "a\0.py", "./.."]
)
def test_a_shipped_name_cannot_leave_its_folder(tmp_path, store, name):
    folder = Folder(store, "job")
    files = {"fine.py": b"", name.format(tmp=tmp_path): b"code"}
    fd = job_file.Pickled(Job([1], "stack", None, {})).write(files)
    with open(fd, "rb"), pytest.raises(ValueError, match="would leave"):
        list(folder.add_code(job_sections.code_in(fd)))
    assert list(tmp_path.rglob("*")) == [store.folders.root(), folder.path]


def test_a_damaged_shipment_writes_only_inside_its_folder(tmp_path, store):
    chance, refused = random.Random(3), 0
    with open(job_file.Pickled(Job([1], "stack", None, {})).write({"a/b.py": b"code"}), "rb") as file:
        file.seek(0)
        whole = file.read()
    for number in range(300):
        folder = Folder(store, str(number))
        with open(syscalls.memfd_create("damaged"), "wb", buffering=0) as file:
            file.write(whole[:-40] + mutated(whole[-40:], chance))
            try:
                list(folder.add_code(job_sections.code_in(file.fileno())))
            except ValueError:
                refused += 1
        folder.close()
    assert refused > 100
    assert list(tmp_path.rglob("*")) == [store.folders.root()]


def test_an_address_parses_to_itself_or_is_refused_by_name():
    chance, parsed = random.Random(4), 0
    for _ in range(5000):
        text = mutated(chance.choice([b"tcp://a:1,[::1]:22", b"dns://n.ml:70", b"ipc:///p"]), chance)
        try:
            places = addresses.parse("address", text.decode("latin-1")).endpoints
        except ValueError as error:
            assert str(error).startswith("address")
        else:
            parsed += 1
            assert all(
                place.port is None or addresses.parse("", str(place)).endpoints == (place,)
                for place in places
            )
    assert parsed > 100
