"""An executor: takes tasks from the server, one after another, and says when it has grown."""

import os
import time
from collections.abc import Callable

from stoker_protocol import heap, imported
from stoker_protocol.channel import Channel
from stoker_protocol.faults import fault_of
from stoker_protocol.messages import Attach, Broken, Grown, Ready, Spent, Task, ToExecutor
from stoker_protocol.shared_memory import RingView
from stoker_worker import note, priority, setup
from stoker_worker.runner import Runner
from stoker_worker.streams import UsedUp

_WEIGH_SECONDS = 0.25
_WEIGH_SHARE = 0.005  # of the executor's time: weighing walks its page tables


def run(channel_fd: int, note_fd: int, cache_fd: int, prepare: Callable[[], setup.Prepared]) -> None:
    server: Channel[ToExecutor] = Channel(channel_fd, ToExecutor)
    words = note.Note(note_fd).words
    words[note.PID] = os.getpid()
    note.dump_stack_on_death(note_fd)
    heap.keep_freed_memory()  # for the callback's arrays
    stage = "could not be set up:"
    try:
        niceness_due = priority.give_way()
        prepared = prepare()
        variables = imported.variables() if prepared.unpickled else {}
        stage = "has a worker_init that raised"
        setup.initialise_executor(prepared.job)
    except BaseException as error:
        server.send(Broken(fault_of(error, stage)))
        return
    runner: Runner = prepared.make_runner(words) if prepared.make_runner else Runner(prepared, words)
    runner.use_cache(cache_fd)
    rings: dict[int, RingView] = {}
    if prepared.unpickled:
        server.send(Ready(prepared.info, imported.libraries(), variables, imported.stamps()))
    else:  # a fork has the trainer's own modules, and looking at them would copy their pages
        server.send(Ready(prepared.info))
    scale = _Scale()
    while True:
        messages, fds = server.receive()
        for message in messages:
            if isinstance(message, Task):
                try:
                    done, spilled = runner.run(message, rings[message.feed])
                except UsedUp:
                    server.send(Spent())
                    return
                server.send(done, fds=spilled)
                for fd in spilled:
                    os.close(fd)
            elif isinstance(message, Attach):
                rings[message.feed] = RingView(fds[0])
            else:
                runner.forget(message.feed)
                rings.pop(message.feed).close()
        niceness_due = priority.lower_session(niceness_due)
        if (growth := scale.growth_if_due()) is not None:
            server.send(Grown(growth))


class _Scale:
    """Reference counts dirty the pages that an executor shares with its template, one by one."""

    def __init__(self) -> None:
        self._due = 0.0
        self._empty = self._weigh()

    def growth_if_due(self) -> int | None:
        return self._weigh() - self._empty if time.monotonic() >= self._due else None

    def _weigh(self) -> int:
        """Bytes of anonymous memory in use, with shared pages counted by their share."""
        started = time.thread_time()
        try:
            with open("/proc/self/smaps_rollup") as lines:
                size = sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss_Anon:"))
            size -= heap.kept_bytes()
        except OSError:
            size = 0
        self._due = time.monotonic() + max(_WEIGH_SECONDS, (time.thread_time() - started) / _WEIGH_SHARE)
        return size
