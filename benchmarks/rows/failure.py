"""One of 3 workers is killed, frozen or drained in mid-sample: the trainer's longest stall, and its bytes.

Steps of 60 ms take 8 samples of 40 ms, which keeps 5.3 executors busy, and the two workers that stay have 8.
The window is 2 batches, so it hides about 80 ms of a delay. SIGKILL and SIGSTOP go to all of the worker's
processes, and SIGTERM to its server. The stall is the longest wait in next() from then on, and "none" is
taken as within 20 ms of an undisturbed run. Samples are random, and every batch is compared with an inline
run's.
"""

import contextlib
import hashlib
import signal
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import sources
from benchmarks.contestants import STOKER
from benchmarks.pool import PATIENCE_SECONDS, Pool, Worker, send, wait_for
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values

BATCH_SIZE, SAMPLE_SECONDS, STEP_SECONDS, EXECUTORS, PREFETCH, WARM_UP_STEPS = 8, 0.04, 0.06, 4, 2, 4
CALM = "undisturbed"
SIGNALS = {CALM: 0, "killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "drained": signal.SIGTERM}
TARGETS = {
    "killed": Target("value", "<", 0.3),
    "frozen": Target("value", "<", 2),
    "drained": Target("excess", "<=", 0.02),
}


def measure(runner: Runner) -> list[Figure]:
    stalls = runner.compare(trial, [STOKER], steps=5 if runner.quick else 10)[STOKER]
    return [
        Figure(f"longest stall, {event}, s", stalls[event], CALM, stalls[CALM], target)
        for event, target in TARGETS.items()
    ]


def trial(contestant: str, steps: int) -> Values:
    source, stalls, digests = sources.Noisy(SAMPLE_SECONDS), {}, {}
    with Pool() as pool:
        survivors = [pool.start(EXECUTORS) for _ in range(2)]
        victims = {event: pool.start(EXECUTORS) for event in TARGETS}
        victims[CALM] = victims["killed"]
        for victim in victims.values():
            victim.address()  # so that none starts up on the clock
        for event, signal_number in SIGNALS.items():
            victim = victims[event]
            with pool.warm_loader([*survivors, victim], source, BATCH_SIZE, prefetch=PREFETCH) as loader:
                stalls[event], digests[event] = train(loader, victim, signal_number, steps)
            if signal_number == signal.SIGSTOP:
                send(victim.processes(), signal.SIGKILL)
        if status := victims["drained"].process.wait(PATIENCE_SECONDS):
            raise AssertionError(f"the drained worker exited with status {status}")
    compare_with_inline(digests)
    return stalls


def train(loader: Iterable[Any], victim: Worker, signal_number: int, steps: int) -> tuple[float, list[str]]:
    """The longest wait from the signal to `steps` steps after it, and the digests of all batches."""
    batches, digests = iter(loader), []

    def step() -> float:
        asked = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - asked
        digests.append(digest(batch))
        time.sleep(STEP_SECONDS)
        return waited

    for _ in range(WARM_UP_STEPS):
        step()
    with ThreadPoolExecutor(1) as thread:
        struck = thread.submit(strike, victim, signal_number)
        wait = step()
        while not struck.done():
            wait = step()
        struck.result()
    return max(wait, *(step() for _ in range(steps))), digests


def strike(victim: Worker, signal_number: int) -> None:
    """Send the signal just after the victim has begun a sample: losing an idle worker costs nothing."""
    processes = victim.processes()
    mark = victim.folder / sources.Noisy.MARK
    mark.unlink(missing_ok=True)
    wait_for("the victim to begin a sample", mark.exists, interval=0.002)
    send(processes[:1] if signal_number == signal.SIGTERM else processes, signal_number)


def digest(batch: Sequence[Any]) -> str:
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in batch)).hexdigest()


def compare_with_inline(digests: dict[str, list[str]]) -> None:
    """Refuse a run whose batches are not those that the loader makes with no worker at all."""
    import stoker

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        stoker.Loader(sources.Noisy(0), BATCH_SIZE, workers=0) as inline,
    ):
        batches = iter(inline)
        expected = [digest(next(batches)) for _ in range(max(map(len, digests.values())))]
    for event, seen in digests.items():
        if seen != expected[: len(seen)]:
            raise AssertionError(f"with a worker {event}, the batches differ from an inline run's")
