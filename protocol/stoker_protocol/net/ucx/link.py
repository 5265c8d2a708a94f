"""One session's UCX connection. It has a UCX worker to itself, whose end is the end of all its transfers.

trainer: open --- Hello ---> worker: accept
         join <-- Welcome --
              -- greeting ->         (over UCX; its tag is a secret of the control connection)
       linked <- greeting --         linked
"""

import contextlib
import functools
import itertools
import re
import secrets
from collections import deque
from collections.abc import Callable
from typing import Any

from stoker_protocol.messages.wire import UcxEnd
from stoker_protocol.net import data_threads
from stoker_protocol.net.ucx import library
from stoker_protocol.net.ucx.gate import Gate
from stoker_protocol.net.ucx.library import Context, UcxError
from stoker_protocol.ring import memfd
from stoker_protocol.system.loop import Action, Loop

_GREETING = 64 << 10  # large enough to go the way of batches, so that all their connections are made
# With these, a peer on this machine reaches into this process itself, and may do so when it thaws.
_BY_ADDRESS = re.compile("cma|knem|xpmem|unknown")
_EAGER_TURNS = 16
_BUSY_SECONDS = 0.001


@functools.cache
def _context(thread: data_threads.DataThread) -> Context:
    return Context(thread.post)


class UcxLink:
    """Its methods and callbacks are the main thread's, unless they say otherwise.

    `failed` is called at most once, and no callback but that of `close` after it or after `close`.
    """

    def __init__(self, loop: Loop, failed: Callable[[str], None]) -> None:
        self._thread = data_threads.take(loop)
        self._post_back = loop.door()
        self._failed = failed
        self._closed = False
        # The thread's:
        self._stopped = False
        self._gate: Gate[Any] | None = None
        self._worker: Any = None
        self._endpoint: Any = None
        self._requests: deque[tuple[Any, memoryview, Action]] = deque()
        self._own_tags = self._peers_tags = itertools.count()
        self._idle_turns = 0
        self._retrying = False
        self._way = "unknown"

    def open(self, opened: Callable[[UcxEnd], None], *, needs_rdma: bool) -> None:
        """The trainer's first step."""
        self.in_thread(lambda: self._tell(functools.partial(opened, self._open(needs_rdma))))

    def accept(self, peer: UcxEnd, opened: Callable[[UcxEnd], None], linked: Callable[[str], None]) -> None:
        """The worker's only step. `linked` gets what UCX runs over."""

        def work() -> None:
            end = self._open(peer.needs_rdma)
            self._join(peer, linked, first=False)
            self._tell(lambda: opened(end))

        self.in_thread(work)

    def join(self, peer: UcxEnd, linked: Callable[[str], None]) -> None:
        """The trainer's second step."""
        self.in_thread(lambda: self._join(peer, linked, first=True))

    def send(self, view: bytes | memoryview) -> None:
        """It must be of a mapping, and not change until the peer has it."""
        self.in_thread(lambda: self._send(memoryview(view), lambda: None))

    def close(self, then: Action = lambda: None) -> None:
        """`then` is called once UCX in this process has stopped."""
        if not self._closed:
            self._closed = True
            self._thread.users -= 1
        self._thread.post(self._stop)
        self._thread.post(lambda: self._post_back(then))

    def in_thread(self, action: Action) -> None:
        self._thread.post(lambda: self._guarded(action))

    def receive(self, view: memoryview, then: Action) -> None:
        """In the thread, as is `then`, which is called only if all of `view` has been written."""
        self._start(self._worker.tag_recv, next(self._own_tags), view, then)

    def _send(self, view: memoryview, then: Action) -> None:
        self._start(self._endpoint.tag_send, next(self._peers_tags), view, then)

    def _start(self, operation: Callable[..., Any], tag: int, view: memoryview, then: Action) -> None:
        context = _context(self._thread)
        context.register(view)
        self._requests.append((operation(library.array(view), context.ucxx.UCXXTag(tag)), view, then))
        self._thread.loop.soon(self._turn)

    def _open(self, needs_rdma: bool) -> UcxEnd:
        context = _context(self._thread)
        if needs_rdma and not context.has_rdma:
            raise UcxError("this build of UCX cannot use the RDMA device, or UCX_TLS rules it out")
        self._gate = Gate(context.new_worker)
        self._worker = self._gate.made
        self._thread.loop.watch(self._worker.epoll_file_descriptor, lambda _: self._turn())
        tag = secrets.randbits(63)
        self._own_tags = itertools.count(tag)
        self._thread.loop.soon(self._turn)
        return UcxEnd(bytes(self._worker.address), self._gate.hosts, tag, needs_rdma)

    def _join(self, peer: UcxEnd, then: Callable[[str], None], *, first: bool) -> None:
        def dial(sent: Action) -> None:
            address = _context(self._thread).ucxx.UCXAddress.create_from_buffer(peer.address)
            self._endpoint = self._worker.create_endpoint_from_worker_address(address, True)
            self._send(memfd.map_blank(_GREETING), sent)

        def linked() -> None:
            assert self._gate
            self._gate.admit(())
            self._way = library.transports_of(self._endpoint)
            self._tell(lambda: then(self._way))

        assert self._gate
        self._gate.admit(peer.hosts)
        self._peers_tags = itertools.count(peer.tag)
        if first:
            dial(lambda: None)
        self.receive(memfd.map_blank(_GREETING), linked if first else lambda: dial(linked))

    def _turn(self) -> None:
        self._guarded(self._progress)

    def _progress(self) -> None:
        requests = self._requests
        self._worker.progress()
        while requests and requests[0][0].completed:
            requests[0][0].check_error()
            self._idle_turns = 0
            requests.popleft()[2]()
        if self._endpoint:
            self._endpoint.raise_on_error()
        if self._worker.arm():
            self._idle_turns = 0
        elif not self._retrying:  # UCX cannot sleep while a peer's queue in shared memory is full
            self._retrying, self._idle_turns = True, self._idle_turns + 1
            self._thread.loop.later(0 if self._idle_turns < _EAGER_TURNS else _BUSY_SECONDS, self._retry)

    def _retry(self) -> None:
        self._retrying = False
        self._turn()

    def _guarded(self, action: Action) -> None:
        if self._stopped:
            return
        try:
            action()
            return
        except Exception as error:
            reason = str(error) or type(error).__name__
        # Out here the traceback is gone, which would keep UCX's objects alive.
        self._stop()
        self._tell(lambda: self._failed(reason))

    def _tell(self, action: Action) -> None:
        self._post_back(lambda: None if self._closed else action())

    def _stop(self) -> None:
        self._stopped = True
        if self._worker is None or self._gate is None:
            return
        self._thread.loop.forget(self._worker.epoll_file_descriptor)
        views = [view for _, view, _ in self._requests]  # mapped until UCX has let go of them
        for view in views if _BY_ADDRESS.search(self._way) else ():
            memfd.bar(view)
        with contextlib.suppress(Exception):
            if self._endpoint:
                self._endpoint.close_blocking()
            self._worker.progress()
        self._requests.clear()
        self._endpoint = self._worker = self._gate.made = None
