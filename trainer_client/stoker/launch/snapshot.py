"""Takes the snapshot of a source: a fork that becomes the template, or pickles the job for one elsewhere."""

import contextlib
import functools
import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from stoker.launch.start_method import Start
from stoker.logs import log, logger
from stoker_protocol.messages.local import Launch, Pack, Shipment, ToTemplate
from stoker_protocol.messages.tasks import Broken, Fault
from stoker_protocol.shipping import job_offer, module_state, shared_objects
from stoker_protocol.shipping.job_file import Pickled
from stoker_protocol.sources import Job
from stoker_protocol.system import machine, signals
from stoker_protocol.system.channel import Channel, Hangup
from stoker_worker.process import after_fork, environment, lifetime, memory_use, priority, thread_pools
from stoker_worker.template import main as template

_SLOW_PICKLE_SECONDS = 1.0
POLL_SECONDS = 0.0003


class JobPlan(NamedTuple):
    """A job, and how it gets to its workers."""

    job: Job
    key: str | None
    start: Start
    name: str
    ship: tuple[str, ...] = ()


class Snapshot(NamedTuple):
    pid: int | None  # of the fork, if there is one
    method: str


def with_fitting_threads(job: Job, executors: int) -> Job:
    return replace(job, env=thread_pools.within(machine.core_share(), executors, job.env) | job.env)


def take(plan: JobPlan, fd: int) -> Snapshot:
    """Takes over `fd`, the channel to the receiver."""
    start = plan.start
    if start.method != "cluster":
        env = priority.defaults(os.environ) | environment.for_job(plan.job.env)
        plan = plan._replace(job=replace(plan.job, env=env))
    with contextlib.ExitStack() as closing:
        server = closing.enter_context(contextlib.closing(Channel[Any](fd, ToTemplate | Pack)))
        if start.may_fork:
            return Snapshot(_fork(plan, server), start.method)
        started = time.monotonic()
        if start.preferred and (fault := _ship_here(plan, server, signals.handled())):
            text = f"{start.preferred}. But it forks, since the source {fault.summary}"
            log(logging.WARNING, plan.name, text)
            return Snapshot(_fork(plan._replace(start=Start("fork")), server), "fork")
        if not start.preferred and (pack := _ship(plan, server, signals.handled())):
            # The key vouches for the source, so it can be pickled later, if at all.
            threading.Thread(target=_pack_if_asked, args=(server, pack), daemon=True).start()
            closing.pop_all()
    if (seconds := time.monotonic() - started) > _SLOW_PICKLE_SECONDS:
        reason = start.preferred or "the trainer's native threads (JAX's, say) rule out a fork"
        advice = "Build it on the worker with stoker.Factory, or give it a key"
        log(logging.WARNING, plan.name, f"pickling the source took {seconds:.1f} s, as {reason}. {advice}")
    return Snapshot(None, start.method)


@functools.cache
def warn_of_unkept_bounds() -> None:
    """Once in a process."""
    if unkept := memory_use.unkept_bounds():
        logger.log(unkept.level, unkept.text)


def has_ended(pid: int) -> bool:
    """If so, it has been reaped."""
    try:
        return bool(os.waitpid(pid, os.WNOHANG)[0])
    except ChildProcessError:  # the user's code reaps children too
        return True


def reap(pid: int, patience: float) -> None:
    """Waits for a snapshot that has been told to end, and kills it if it does not."""
    deadline = time.monotonic() + patience
    while not has_ended(pid):
        if time.monotonic() >= deadline:
            os.kill(pid, signal.SIGKILL)
        time.sleep(POLL_SECONDS)


def _ship(plan: JobPlan, server: Channel[Any], handled: list[int]) -> Callable[[], None] | None:
    """For a cluster and a key, it only offers the job, and returns the function that pickles it."""
    if plan.start.method == "cluster":
        return job_offer.offer(server, plan.job, plan.key, plan.ship)
    if fault := _ship_here(plan, server, handled):
        server.send(Broken(structs.replace(fault, summary=f'{fault.summary}. start="fork" needs no pickle')))
    return None


def _ship_here(plan: JobPlan, server: Channel[Any], handled: list[int]) -> Fault | None:
    """To a template on this machine, unless it cannot be pickled."""
    job, unasked = plan.job, plan.start.preferred is not None
    with shared_objects.passing() as passing:
        try:
            pickled = Pickled(job, like_a_fork=unasked)
        except Exception as error:
            return job_offer.unshippable(job, error)
    if unasked and (module := module_state.unimportable(pickled.modules)):
        return Fault(f"needs the module {module}, which cannot be imported by its name")
    variables = environment.encoded(environment.SAME_HASHES | dict(os.environ) | job.env)
    launch = Launch(
        environment.import_path(), os.getcwdb(), variables, handled, environment.python_path(job.env)
    )
    fds = [pickled.write({}), *passing.bundle()]
    try:
        server.send(Shipment(pickled.digest, launch), fds=fds)
    finally:
        for fd in fds:
            os.close(fd)
    return None


def _pack_if_asked(server: Channel[Any], pack: Callable[[], None]) -> None:
    with contextlib.closing(server), contextlib.suppress(Hangup):
        server.receive()
        pack()


def _fork(plan: JobPlan, server: Channel[Any]) -> int:
    def child() -> None:
        lifetime.tie_to_server(server)
        after_fork.leave_trainer(offsets)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if plan.start.method == "fork":
            template.run_forked(server, plan.job)
        elif pack := _ship(plan, server, handled):
            _pack_if_asked(server, pack)

    thread_pools.before_fork(os.environ | plan.job.env)
    lifetime.flush_output()
    offsets = after_fork.read_offsets()
    handled = signals.handled()
    return fork_trainer(child)


def fork_trainer(child: Callable[[], None]) -> int:
    """The child begins with all signals blocked: the trainer's handlers must not run there."""
    with signals.blocked(signals.ALL):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*\bfork\(\)", DeprecationWarning)
            pid = os.fork()
        if not pid:
            lifetime.run_and_exit(child)
    return pid
