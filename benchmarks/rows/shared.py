"""The CPU time of four trainers under `share=True`, beside that of one trainer that does not share.

Each is a process of its own, and takes the same shuffled batches of 64 from the `jpeg` row's source. The
time is that of all processes (trainers, receivers, workers and executors), from the moment when all trainers
are set up and start together until the last has its last batch. The workers are one on `ipc://`, or two on
`tcp://` over loopback, where each trainer's copy of a batch also costs a trip through the kernel.
"""

import contextlib
import itertools
import multiprocessing
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Barrier
from threading import BrokenBarrierError

from benchmarks import sources, trainer
from benchmarks.contestants import STOKER, WORKERS
from benchmarks.pool import PATIENCE_SECONDS, Pool, address_of, wait_for
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import TIMEOUT_SECONDS, Runner, Values
from benchmarks.tree import Tree

BATCH_SIZE, TRAINERS = 64, 4
ALONE = "one trainer"
COST = "ms of CPU a batch"


def measure(runner: Runner) -> list[Figure]:
    figures = []
    for scheme in "ipc", "tcp":
        results = runner.compare(trial, [STOKER, ALONE], scheme=scheme, steps=4 if runner.quick else 100)
        figures += [
            versus(results, COST, ALONE, Target("ratio", "<", 1.4), label=f"{COST}, {scheme}"),
            Figure(f"% hits, {scheme}", results[STOKER]["hits"], "ceiling", 100 - 100 / TRAINERS),
        ]
    return figures


def trial(contestant: str, scheme: str, steps: int) -> Values:
    count, tree, forking = (
        TRAINERS if contestant == STOKER else 1,
        Tree(),
        multiprocessing.get_context("fork"),
    )
    barrier, hits = forking.Barrier(count + 1), forking.Value("q")
    with Pool() as pool:
        workers = [pool.start(WORKERS, None)] if scheme == "ipc" else [pool.start(WORKERS // 2) for _ in "ab"]
        arguments = address_of(workers), pool.token, count > 1, steps, barrier, hits
        for _ in range(count):
            process = forking.Process(target=train, args=arguments)
            process.start()
            pool.callback(process.join, PATIENCE_SECONDS)
        pool.callback(barrier.abort)
        barrier.wait(PATIENCE_SECONDS)
        tree.settle()
        used = tree.cpu_clock()
        barrier.wait(PATIENCE_SECONDS)
        barrier.wait(TIMEOUT_SECONDS)
        seconds = used()
    return {COST: 1000 * seconds / steps, "hits": 100 * hits.value / (count * steps * BATCH_SIZE)}


def train(address: str, token: str, share: bool, steps: int, barrier: Barrier, hits: Synchronized) -> None:
    """It stays until the barrier is broken, so that its processes' clocks can be read."""
    import stoker

    source = sources.Jpeg()
    with stoker.connect(address, token=token, transport="zmq") as cluster:
        cluster.warm(source)
        with stoker.Loader(source, BATCH_SIZE, shuffle=True, cluster=cluster, share=share) as loader:
            wait_for("set-up", lambda: loader.stats()["setup_seconds"])
            barrier.wait()
            barrier.wait()
            for batch in itertools.islice(loader, steps):
                trainer.touch(batch)
            with hits.get_lock():
                hits.value += loader.stats()["share_hits"]
            with contextlib.suppress(BrokenBarrierError):
                barrier.wait()
                barrier.wait()
