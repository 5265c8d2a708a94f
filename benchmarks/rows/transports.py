"""Ready-made images at batch 256 from one worker over loopback: UCX's TCP and ZeroMQ, beside each bare.

The worker has 2 executors. A bare transport sends one collated batch again and again into shared memory, so
it pays for no callback and no collate. The receiver's CPU is that of all its threads. It needs the ucx extra.
"""

import os

import psutil

from benchmarks import bare, sources
from benchmarks.contestants import WORKERS
from benchmarks.pool import Pool
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, UnavailableError, Values
from benchmarks.throughput import WARM_UP, rates, repeat_for
from benchmarks.trainer import touch, verify
from stoker_protocol.net.ucx import devices

BATCH_SIZE = 256
_FIRST_BATCHES = 16  # which fill the rings' pages


def measure(runner: Runner) -> list[Figure]:
    if not devices.installed():
        raise UnavailableError(devices.NOT_INSTALLED)
    results = runner.compare(
        trial, ["ucx", "bare ucx", "zmq", "bare zmq"], seconds=0.2 if runner.quick else 3
    )

    def figure(label: str, name: str, ours: str, rival: str, target: Target | None) -> Figure:
        return Figure(label, results[ours][name], rival, results[rival][name], target)

    return [
        figure("GB/s, UCX", "GB/s", "ucx", "bare ucx", Target("ratio", ">=", 0.8)),
        figure("GB/s, UCX", "GB/s", "ucx", "zmq", Target("ratio", ">=", 1)),
        figure("GB/s, ZeroMQ", "GB/s", "zmq", "bare zmq", None),
        figure("receiver CPU s/GB, UCX", "CPU s/GB", "ucx", "bare ucx", Target("ratio", "<=", 1.3)),
        figure("receiver CPU s/GB, ZeroMQ", "CPU s/GB", "zmq", "bare zmq", Target("ratio", "<=", 1.3)),
    ]


def trial(contestant: str, seconds: float) -> Values:
    if contestant.startswith("bare "):
        return bare.ceiling(contestant.removeprefix("bare "), BATCH_SIZE, seconds)
    return fetch(contestant, seconds, workers=1, executors=WORKERS)


def fetch(transport: str, seconds: float, workers: int, executors: int) -> Values:
    os.environ.update(bare.UCX_OVER_LOOPBACK)
    source = sources.Ready()
    with Pool() as pool:
        started = [pool.start(executors) for _ in range(workers)]
        with pool.warm_loader(started, source, BATCH_SIZE, transport=transport) as loader:
            batches = iter(loader)
            sizes = [touch(next(batches)) for _ in range(_FIRST_BATCHES * workers)]
            warm_steps, _ = repeat_for(seconds * WARM_UP, lambda: touch(next(batches)))
            before = receiver_seconds()
            steps, elapsed = repeat_for(seconds, lambda: touch(next(batches)))
            cpu = receiver_seconds() - before
            verify(next(batches), source, (len(sizes) + warm_steps + steps) * BATCH_SIZE, BATCH_SIZE)
            if loader.stats()["transport"] != transport:
                raise RuntimeError(f"the batches did not come over {transport}")
    costs = {"CPU s/GB": cpu / (steps * sizes[0] / 1e9), "cores": cpu / elapsed}
    return rates(steps / elapsed, BATCH_SIZE, sizes[0]) | costs


def receiver_seconds() -> float:
    children = psutil.Process().children()
    (receiver,) = (each for each in children if each.as_dict(["name"])["name"] == "stoker-receiver")
    return sum(receiver.cpu_times()[:2])
