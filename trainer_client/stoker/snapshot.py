"""Takes the snapshot of a source: a fork that becomes the template, or pickles the job for a spawned one."""

import contextlib
import logging
import os
import signal
import sys
import time
import warnings
from dataclasses import replace

from stoker import shipping
from stoker.logs import log
from stoker_protocol.channel import Channel
from stoker_protocol.messages import ToTemplate
from stoker_protocol.sources import Job
from stoker_worker import inheritance, lifetime, native_threads, template

_SLOW_PICKLE_SECONDS = 1.0


def fork_is_safe() -> bool:
    """JAX's runtime has threads whose locks a fork would find held. Importing JAX starts none."""
    return not getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)


def start_method(asked: str, env: dict[str, str]) -> str:
    if asked != "auto":
        return asked
    cuda = sys.modules.get("torch.cuda")
    # CUDA cannot start again in a fork of a process where it has started.
    needs_own_cuda = env.get("CUDA_VISIBLE_DEVICES") and cuda and cuda.is_initialized()
    return "fork" if fork_is_safe() and not needs_own_cuda else "spawn"


def take(job: Job, start: str, fd: int, name: str) -> int | None:
    """Takes over `fd`, the channel to the server. Returns the fork's pid, if there is one."""
    job = replace(job, env=_environment(job.env))
    with contextlib.closing(Channel[ToTemplate](fd, ToTemplate)) as server:
        if start == "fork" or fork_is_safe():
            return _fork(job, start, server)
        started = time.monotonic()
        shipping.ship(server, job)
    if (seconds := time.monotonic() - started) > _SLOW_PICKLE_SECONDS:
        advice = "Build it on the worker with stoker.Factory, or give equal loaders a key"
        log(
            logging.WARNING,
            name,
            f"pickling the source took {seconds:.1f} s, as JAX rules out a fork. {advice}",
        )
    return None


def reap(pid: int, patience: float) -> None:
    """Waits for a snapshot that has been told to end, and kills it if it does not."""
    deadline = time.monotonic() + patience
    with contextlib.suppress(ChildProcessError):  # the user's code reaps children too
        while not os.waitpid(pid, os.WNOHANG)[0]:
            if time.monotonic() >= deadline:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                return
            time.sleep(0.001)


def _environment(asked: dict[str, str]) -> dict[str, str]:
    no_gpu = {} if "CUDA_VISIBLE_DEVICES" in asked else {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    return no_gpu | native_threads.defaults(os.environ | asked) | asked


def _fork(job: Job, start: str, server: Channel[ToTemplate]) -> int:
    def child() -> None:
        lifetime.tie_to_server(server)
        inheritance.leave_trainer(offsets)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if start == "fork":
            template.run_forked(server, job)
        else:
            shipping.ship(server, job)

    native_threads.before_fork(os.environ | job.env)
    lifetime.flush_output()
    offsets = inheritance.read_offsets()
    # The trainer's handlers must not run in the child, before it has dropped them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*\bfork\(\)", DeprecationWarning)
            pid = os.fork()
        if not pid:
            lifetime.run_and_exit(child)
        return pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
