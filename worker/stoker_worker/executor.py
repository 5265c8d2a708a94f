"""An executor: takes tasks from the server, one after another, and says when it has grown."""

import os
from collections.abc import Callable

from stoker_protocol import heap, holdings, imported
from stoker_protocol.channel import Channel
from stoker_protocol.faults import fault_of
from stoker_protocol.messages import Attach, Broken, Grown, Ready, Spent, Task, ToExecutor
from stoker_protocol.shared_memory import RingView
from stoker_worker import epochs, note, priority, process_memory, setup, stopping, survivors
from stoker_worker.runner import Runner
from stoker_worker.streams import UsedUp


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
        live = prepared.live
        if live is None:
            live = epochs.reads_shared_state(prepared, holdings.walk(prepared.roots()))
        epochs.unshare(prepared)
        stage = "has a worker_init that raised"
        setup.initialise_executor(prepared.job)
    except BaseException as error:
        server.send(Broken(fault_of(error, stage)))
        return
    if prepared.broken and prepared.job.worker_init:
        still_held = {id(value) for _, value in holdings.walk(prepared.roots())}
        if broken := survivors.broken_among([each for each in prepared.broken if id(each[1]) in still_held]):
            server.send(survivors.warning_of(broken))
    runner: Runner = prepared.make_runner(words) if prepared.make_runner else Runner(prepared, words)
    runner.use_cache(cache_fd)
    rings: dict[int, RingView] = {}
    if prepared.unpickled:
        server.send(Ready(prepared.info, imported.libraries(), variables, imported.stamps(), live))
    else:  # a fork has the trainer's own modules, and looking at them would copy their pages
        server.send(Ready(prepared.info, live=live))
    scale = process_memory.Scale()
    while True:
        messages, fds = server.receive()
        for message in messages:
            if isinstance(message, Task):
                stopping.check()
                try:
                    done, spilled = runner.run(message, rings[message.feed])
                except UsedUp:
                    server.send(Spent())
                    return
                stopping.check()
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
