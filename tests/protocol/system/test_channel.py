"""Packets between processes."""

import contextlib
import os

import pytest

from stoker_protocol.messages.tasks import Notice
from stoker_protocol.system import channel
from stoker_protocol.system.channel import Channel, Hangup
from stoker_protocol.system.loop import Link, Loop


@pytest.fixture
def ends():
    left, right = (Channel(fd, Notice) for fd in channel.pair())
    with contextlib.closing(left), contextlib.closing(right):
        yield left, right


def test_a_message_larger_than_a_packet_arrives_with_its_descriptor(ends):
    message = Notice(1, "x" * 50 * channel.MAX_PACKET)
    with open(__file__) as file:
        ends[0].send(message, fds=[file.fileno()])
        messages, (fd,) = ends[1].receive()
        with open(fd) as copy:
            assert os.path.sameopenfile(copy.fileno(), file.fileno())
    assert messages == [message]


def test_last_words_arrive_even_if_the_peer_died_with_packets_unread(ends):
    left, right = ends
    right.send(Notice(1, "never read"))
    left.send(Notice(1, "last words"))
    left.close()
    assert right.receive() == ([Notice(1, "last words")], [])
    with pytest.raises(Hangup):
        right.receive()


def test_a_link_keeps_order_when_the_socket_is_full():
    loop, received = Loop(), []
    sent = [Notice(number, "x" * 5000) for number in range(2000)]
    links = [
        Link(loop, fd, Notice, lambda got, _: received.append(got), pytest.fail) for fd in channel.pair()
    ]
    for message in sent:
        links[0].send(message)
    loop.run(until=lambda: len(received) == len(sent))
    for link in links:
        link.close()
    assert received == sent
