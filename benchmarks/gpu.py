"""What the rows on a GPU share.

Their `figures` take a device, so that a test can run the same code on the CPU. `python -m benchmarks` never
does that.
"""

import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import throughput
from benchmarks.contestants import STOKER, WORKERS, prepare
from benchmarks.runner import Runner, TrialError, UnavailableError
from benchmarks.trainer import verify

PROBE = """
import torch
if not torch.cuda.is_available():
    print("torch sees no CUDA device" if torch.version.cuda else f"torch {torch.__version__} has no CUDA")
"""


def required() -> str:
    """The device to measure on."""
    probe = _probe()
    if probe.returncode:
        raise TrialError("torch could not look for a GPU", probe.stderr)
    if reason := probe.stdout.strip():
        raise UnavailableError(f"it needs a GPU, and {reason}")
    return "cuda"


@functools.cache
def _probe() -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)


def setting(runner: Runner, device: str, batch_size: int = 256) -> dict[str, Any]:
    """The arguments that every trial takes. A smoke run has few workers and small batches."""
    workers, shrink = (WORKERS, 32) if runner.quick else (14, 1)
    return {"device": device, "workers": workers, "batch_size": batch_size // shrink}


def synchronize(device: str) -> None:
    """Wait for all of the device's streams."""
    import torch

    if device == "cuda":
        torch.cuda.synchronize()


def rate(device: str, seconds: float, step: Callable[[], object]) -> float:
    """Steps a second, after as long a warm-up. The device is idle when the clock starts and when it stops."""
    throughput.repeat_for(seconds, step)
    synchronize(device)
    started = time.perf_counter()
    steps, _ = throughput.repeat_for(seconds, step)
    synchronize(device)
    return steps / (time.perf_counter() - started)


@contextlib.contextmanager
def batches(
    contestant: str, source: Any, batch_size: int, device: str, workers: int
) -> Iterator[Callable[[], Any]]:
    """A function that gives the next batch on the device. The first batch and the last are checked."""
    with prepare(contestant)(source, batch_size, workers=workers, device=device) as loader:
        iterator, taken = iter(loader), 0

        def take() -> Any:
            nonlocal taken
            taken += 1
            batch = next(iterator)
            return batch if contestant == STOKER else [leaf.to(device, non_blocking=True) for leaf in batch]

        def check() -> None:
            batch = take()
            if any(leaf.device.type != device for leaf in batch):
                raise AssertionError(f"{contestant}'s batch is not on the device {device!r}")
            verify([leaf.cpu() for leaf in batch], source, (taken - 1) * batch_size, batch_size)

        check()
        yield take
        check()
