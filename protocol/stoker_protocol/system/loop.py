"""The event loop of the receiver and the server.

asyncio would add a third to their start-up, and has no use for packets that carry descriptors.
"""

import functools
import heapq
import itertools
import os
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from stoker_protocol.system import syscalls
from stoker_protocol.system.channel import MAX_PACKET, Channel, Hangup, encode

M = TypeVar("M")
T = TypeVar("T")
Action = Callable[[], None]
Post = Callable[[Action], None]
_PACKETS_A_TURN = 32
_ONE = (1).to_bytes(8, sys.byteorder)  # for an eventfd


class Loop:
    """Sleeps until a descriptor or a timer needs it."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._timers: list[tuple[float, int, Action]] = []
        self._serial = itertools.count()
        self._soon: dict[Action, None] = {}
        self._nap = 0.0
        self._wake: int | None = None
        self._posted: deque[Action] = deque()

    def watch(self, fd: int, handler: Callable[[int], None], *, write: bool = False) -> None:
        events = select.EPOLLIN | (select.EPOLLOUT if write else 0)
        (self._epoll.modify if fd in self._handlers else self._epoll.register)(fd, events)
        self._handlers[fd] = handler

    def forget(self, fd: int) -> None:
        del self._handlers[fd]
        self._epoll.unregister(fd)

    def later(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._serial), action))

    def soon(self, action: Action) -> None:
        """Runs `action` once before the next sleep, however often it is asked for."""
        self._soon[action] = None

    def door(self) -> Post:
        """A function by which any thread has this loop run actions, in order."""
        if self._wake is None:
            self._wake = syscalls.eventfd()
            self.watch(self._wake, self._run_posted)
        return self._post

    def in_thread(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """For calls that block, such as looking up a name. `work` must not raise."""
        post = self.door()
        threading.Thread(target=lambda: post(functools.partial(then, work())), daemon=True).start()

    def _post(self, action: Action) -> None:
        self._posted.append(action)
        os.write(self._wake or 0, _ONE)

    def _run_posted(self, events: int) -> None:
        os.read(self._wake or 0, len(_ONE))
        try:
            for _ in range(len(self._posted)):
                self._posted.popleft()()
        finally:
            if self._posted:
                os.write(self._wake or 0, _ONE)

    def nap(self, seconds: float) -> None:
        """Lets events gather for this long before the next are handled."""
        self._nap = seconds

    def run(self, until: Callable[[], bool]) -> None:
        soon, timers = self._soon, self._timers
        while True:
            while soon:
                action = next(iter(soon))
                del soon[action]
                action()
            if until():
                return
            if self._nap:
                time.sleep(self._nap)
                self._nap = 0.0
            timeout = max(0.0, timers[0][0] - time.monotonic()) if timers else -1
            for fd, events in self._epoll.poll(timeout, 64):
                if handler := self._handlers.get(fd):
                    handler(events)
            while timers and timers[0][0] <= time.monotonic():
                heapq.heappop(timers)[2]()


class Link(Generic[M]):
    """A channel on a loop. Sending never waits, and messages of one turn share a packet.

    What queues up here is bounded by its senders' credit.
    """

    def __init__(
        self,
        loop: Loop,
        fd: int,
        incoming: Any,
        on_message: Callable[[M, list[int]], None],
        on_hangup: Action,
    ) -> None:
        self._loop = loop
        self._fd = fd
        self._channel: Channel[M] = Channel(fd, incoming)
        self._on_message = on_message
        self._on_hangup = on_hangup
        self._messages: list[object] = []
        self._packets: deque[tuple[bytes, Sequence[int]]] = deque()
        self._blocked = False
        self.closed = False
        loop.watch(fd, self._on_events)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """Takes over `fds`, and closes them once they are sent."""
        if fds:
            self._seal()
            self._packets.append((encode([message]), fds))
        else:
            self._messages.append(message)
        self._loop.soon(self._flush)

    def trust(self, trusted: bool) -> None:
        """Whether the peer may send descriptors."""
        self._channel.trusted = trusted

    def drain(self) -> None:
        """Handles all that has come."""
        while not self.closed and self._read():
            pass

    def say_no_more(self) -> None:
        """The peer sees a hangup, and can still be heard."""
        self._channel.hang_up(socket.SHUT_WR)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.forget(self._fd)
            self._channel.close()
            self._loop.soon(self._flush)

    def _on_events(self, events: int) -> None:
        if events & select.EPOLLOUT:
            self._flush()
        if events != select.EPOLLOUT:
            for _ in range(_PACKETS_A_TURN):
                if self.closed or not self._read():
                    break

    def _read(self) -> bool:
        try:
            messages, fds = self._channel.receive(wait=False)
        except Hangup:
            self.close()
            self._on_hangup()
            return False
        for message in messages:
            self._on_message(message, fds)
        return bool(messages)

    def _seal(self) -> None:
        if self._messages:
            packet = encode(self._messages)
            if len(packet) <= MAX_PACKET:
                self._packets.append((packet, ()))
            else:
                self._packets.extend((encode([message]), ()) for message in self._messages)
            self._messages.clear()

    def _flush(self) -> None:
        self._seal()
        packets = self._packets
        while packets:
            packet, fds = packets[0]
            try:
                if not self.closed and not self._channel.send_packet(packet, fds, wait=False):
                    break
            except Hangup:
                pass  # reading reports it, after the peer's last words
            packets.popleft()
            for fd in fds:
                os.close(fd)
        if not self.closed and self._blocked != bool(packets):
            self._blocked = bool(packets)
            self._loop.watch(self._fd, self._on_events, write=self._blocked)
