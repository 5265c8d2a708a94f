"""What keeps UCX from the wrong pages, and strangers from its ports. None of it needs UCX."""

import contextlib
import ctypes
import errno
import os
import socket

import pytest

from stoker_protocol.net.ucx.gate import Gate
from stoker_protocol.net.ucx.library import UcxError
from stoker_protocol.ring import memfd
from stoker_protocol.ring.allocator import Allocator
from stoker_protocol.ring.file import RingFile

MIB = 1 << 20


@pytest.fixture
def file():
    fd = memfd.create("test", memfd.FIRST_REGION)
    made = RingFile(fd, 16 * MIB)
    yield made
    made.drop_mappings()
    os.close(fd)


@pytest.mark.parametrize("lent", [False, True])
@pytest.mark.parametrize("tainted", [False, True])
def test_a_pinned_slot_is_not_used_again_until_its_last_writer_has_stopped(lent, tainted):
    ring = Allocator(16 * MIB)
    slot = ring.allocate(MIB)
    ring.begin_transfer(slot)
    ring.begin_transfer(slot)
    if lent:
        ring.lend(slot)
        ring.take_back(slot.offset)
    else:
        ring.free(slot)
    ring.end_transfer(slot, tainted=tainted)
    assert ring.allocate(MIB) != slot and not ring.shed
    ring.end_transfer(slot)
    assert ring.shed == [slot] * tainted
    assert ring.allocate(MIB) == slot


def test_a_slot_keeps_its_window_until_it_loses_its_pages(file):
    slot = file.allocator.allocate(MIB)
    first = file.mapping_of(slot, MIB)
    file.allocator.free(slot)
    assert file.mapping_of(file.allocator.allocate(MIB), 100).obj is first.obj
    file.allocator.free(slot)
    file.allocator.allocate(16 * MIB)
    file.fit()
    assert file.punched == {slot.offset}
    assert file.allocator.allocate(MIB) == slot
    assert file.mapping_of(slot, MIB).obj is not first.obj


def test_slots_that_the_user_keeps_do_not_stay_in_windows(file):
    for _ in range(100):
        slot = file.allocator.allocate(MIB)
        file.fit()
        file.mapping_of(slot, 1)
        file.allocator.lend(slot)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "stoker-test" in line]
    assert sum(int(stop, 16) - int(start, 16) for start, stop in spans) <= 33 * MIB


def test_barred_addresses_take_no_write_and_are_not_given_out_again():
    view = memfd.map_blank(MIB)
    address = memfd.extent(view[5:])[0]
    memfd.bar(view[5:])
    del view
    assert address not in [memfd.extent(each)[0] for each in map(memfd.map_blank, [MIB] * 8)]
    with open("/dev/zero", "rb") as zeros:
        assert memfd.libc.read(zeros.fileno(), ctypes.c_void_p(address), 1) == -1
    assert ctypes.get_errno() == errno.EFAULT


def gets_in(listener, source):
    with (
        contextlib.suppress(TimeoutError),
        socket.create_connection(listener.getsockname(), 0.2, (source, 0)),
    ):
        return True
    return False


def test_a_gate_admits_only_the_peer_and_only_while_it_is_open(closing):
    other = closing(socket.create_server(("127.0.0.1", 0)))
    gate = Gate(lambda: closing(socket.create_server(("127.0.0.1", 0))))
    assert gate.hosts == ("127.0.0.1",)
    assert gets_in(other, "127.0.0.2") and not gets_in(gate.made, "127.0.0.2")
    gate.admit(["127.0.0.9", "::1", "127.0.0.2"])
    peer = closing(socket.create_connection(gate.made.getsockname(), 5, ("127.0.0.2", 0)))
    accepted = closing(gate.made.accept()[0])
    assert not gets_in(gate.made, "127.0.0.3")
    gate.admit([])
    assert not gets_in(gate.made, "127.0.0.2")
    peer.sendall(b"!")
    assert accepted.recv(1) == b"!"


@pytest.mark.parametrize("accepted", [False, True])
def test_a_gate_notices_who_came_before_it(closing, accepted):
    def make():
        listener = closing(socket.create_server(("127.0.0.1", 0)))
        closing(socket.create_connection(listener.getsockname()))
        if accepted:
            closing(listener.accept()[0])

    with pytest.raises(UcxError, match="stranger"):
        Gate(make)
