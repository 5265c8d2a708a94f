"""Takes the snapshot of a source: a fork that becomes the template, or pickles the job for one elsewhere."""

import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from stoker.logs import log, logger
from stoker_protocol import classes, machine, offering
from stoker_protocol.channel import Channel, Hangup
from stoker_protocol.messages import Broken, Launch, Pack, Shipment, ToTemplate
from stoker_protocol.shipment import Pickled
from stoker_protocol.sources import Job
from stoker_worker import (
    environment,
    inheritance,
    lifetime,
    native_threads,
    priority,
    process_memory,
    template,
)

_SLOW_PICKLE_SECONDS = 1.0


class JobPlan(NamedTuple):
    """A job, and how it gets to its workers."""

    job: Job
    key: str | None
    start: str  # "fork", "spawn" or "cluster"
    name: str
    ship: tuple[str, ...] = ()


def fork_is_safe() -> bool:
    """JAX's runtime has threads whose locks a fork would find held. Importing JAX starts none."""
    distributed = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return not (
        getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
        or getattr(distributed, "client", None)
    )


def with_fitting_threads(job: Job, executors: int) -> Job:
    return replace(job, env=native_threads.within(machine.core_share(), executors, job.env) | job.env)


def start_method(asked: str, env: dict[str, str]) -> str:
    if asked != "auto":
        return asked
    needs_own_cuda = env.get("CUDA_VISIBLE_DEVICES") and _cuda_has_started()
    return "fork" if fork_is_safe() and not needs_own_cuda else "spawn"


def _cuda_has_started() -> bool:
    """It cannot start again in a fork. Even asking whether there is a GPU starts the driver, which then
    holds this device open."""
    cuda = sys.modules.get("torch.cuda")
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return bool(cuda and cuda.is_initialized()) or "/dev/nvidia-uvm" in links


def take(plan: JobPlan, fd: int) -> int | None:
    """Takes over `fd`, the channel to the receiver. Returns the fork's pid, if there is one."""
    if plan.start != "cluster":
        env = priority.defaults(os.environ) | environment.for_job(plan.job.env)
        plan = plan._replace(job=replace(plan.job, env=env))
    with contextlib.ExitStack() as closing:
        server = closing.enter_context(contextlib.closing(Channel[Any](fd, ToTemplate | Pack)))
        if plan.start == "fork" or fork_is_safe():
            return _fork(plan, server)
        started = time.monotonic()
        if pack := _ship(plan, server):
            # The key vouches for the source, so it can be pickled later, if at all.
            threading.Thread(target=_pack_if_asked, args=(server, pack), daemon=True).start()
            closing.pop_all()
    if (seconds := time.monotonic() - started) > _SLOW_PICKLE_SECONDS:
        advice = "Build it on the worker with stoker.Factory, or give it a key"
        log(
            logging.WARNING,
            plan.name,
            f"pickling the source took {seconds:.1f} s, as JAX rules out a fork. {advice}",
        )
    return None


@functools.cache
def warn_of_unkept_bounds() -> None:
    """Once in a process."""
    if unkept := process_memory.unkept_bounds():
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
        time.sleep(0.001)


def import_path() -> list[bytes]:
    return environment.import_path()


def _ship(plan: JobPlan, server: Channel[Any]) -> Callable[[], None] | None:
    """For a cluster and a key, it only offers the job, and returns the function that pickles it."""
    if plan.start == "cluster":
        return offering.offer(server, plan.job, plan.key, plan.ship)
    try:
        pickled = Pickled(plan.job)
    except Exception as error:
        fault = offering.unshippable(plan.job, error)
        server.send(Broken(structs.replace(fault, summary=f'{fault.summary}. start="fork" needs no pickle')))
        return None
    launch = Launch(
        import_path(),
        os.getcwdb(),
        environment.encoded(environment.SAME_HASHES | dict(os.environ) | plan.job.env),
    )
    with open(pickled.write({}), "rb") as file:
        server.send(Shipment(pickled.digest, launch), fds=[file.fileno()])
    return None


def _pack_if_asked(server: Channel[Any], pack: Callable[[], None]) -> None:
    with contextlib.closing(server), contextlib.suppress(Hangup):
        server.receive()
        pack()


def _fork(plan: JobPlan, server: Channel[Any]) -> int:
    def child() -> None:
        lifetime.tie_to_server(server)
        inheritance.leave_trainer(offsets)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if plan.start == "fork":
            template.run_forked(server, plan.job, census)
        elif pack := _ship(plan, server):
            _pack_if_asked(server, pack)

    native_threads.before_fork(os.environ | plan.job.env)
    lifetime.flush_output()
    offsets = inheritance.read_offsets()
    # The trainer's handlers must not run in the child, before it has dropped them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with contextlib.ExitStack() as stack:
            census = stack.enter_context(classes.census()) if plan.start == "fork" else {}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*\bfork\(\)", DeprecationWarning)
                pid = os.fork()
            if not pid:
                lifetime.run_and_exit(child)
        return pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
