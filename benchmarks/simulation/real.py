"""Real workers and trainers: what the simulation's costs are measured on, and what it is checked against."""

import contextlib
import multiprocessing
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

import stoker
from benchmarks.pool import LOOPBACK, Pool, address_of
from benchmarks.simulation.scenario import Costs, Rank, Scenario
from benchmarks.simulation.source import Scripted
from benchmarks.tree import cpu_seconds
from stoker_protocol.messages import wire

_NAP_SECONDS = 0.002
_CONNECTIONS = 16


def measure_costs(seconds: float) -> Costs:
    """On one worker, with one task at a time, so that no cost is shared between tasks."""
    with Pool() as pool:
        worker = pool.start(1)
        address = worker.address()
        with stoker.connect(address, token=pool.token) as cluster:
            source = Scripted("costs", [_NAP_SECONDS])
            cluster.warm(Scripted("first", [0]))  # so that nothing is still starting
            time.sleep(seconds)
            set_up = _timed(lambda: cluster.warm(source))
            with stoker.Loader(source, 1, cluster=cluster, prefetch=1) as loader:
                batches = iter(loader)
                for _ in range(20):
                    next(batches)
                time.sleep(seconds)
                server, *executors = (process.pid for process in worker.processes())
                others = {each.pid for each in psutil.Process().children(recursive=True)}
                receivers = others - {server, *executors}
                tasks, deadline = 0, time.monotonic() + seconds
                with _cpu_of(receivers, [server], executors) as busy:
                    while time.monotonic() < deadline:
                        tasks += len(next(batches))
                dial, message = _connection_costs(address, pool.token, {server, *receivers}, seconds)
    receiver, server, executor = (each / tasks for each in busy)
    return Costs(receiver, server, executor, message, _latency(), dial, set_up)


def _latency() -> float:
    """Half a round trip to another process over loopback."""
    with (
        socket.create_server((LOOPBACK, 0)) as listener,
        socket.create_connection(listener.getsockname()) as near,
    ):
        with listener.accept()[0] as far:
            echo = subprocess.Popen(["cat"], stdin=far, stdout=far)
        trips = [_timed(lambda: (near.send(b"."), near.recv(1))) for _ in range(200)]
    echo.wait()
    return statistics.median(trips) / 2


def _connection_costs(address: str, token: str, pids: set[int], seconds: float) -> tuple[float, float]:
    """The seconds to dial, and the CPU at each end for a ping: what idle connections add."""
    with _cpu_of(pids) as before:
        time.sleep(seconds)
    with contextlib.ExitStack() as stack:
        began = time.perf_counter()
        for number in range(_CONNECTIONS):  # equal settings would share one
            stack.enter_context(stoker.connect(address, token=token, timeout=100 + number))
        dial = (time.perf_counter() - began) / _CONNECTIONS
        with _cpu_of(pids) as after:
            time.sleep(seconds)
    return dial, max(0, after[0] - before[0]) / 2 / (_CONNECTIONS * seconds / wire.PING_SECONDS)


def run(scenario: Scenario) -> list[float]:
    """Each trainer's samples a second. Each is a process, with a receiver of its own."""
    with Pool() as pool:
        workers = [pool.start(scenario.executors) for _ in range(scenario.workers)]
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, ProcessPoolExecutor(len(scenario.ranks), context) as processes:
            barrier = manager.Barrier(len(scenario.ranks), timeout=200)
            addresses = [address_of(workers[rank.reach or slice(None)]) for rank in scenario.ranks]
            results = [
                processes.submit(_train, rank, address, pool.token, barrier, scenario)
                for rank, address in zip(scenario.ranks, addresses, strict=True)
            ]
            return [result.result() for result in results]


def _train(rank: Rank, address: str, token: str, barrier: Any, scenario: Scenario) -> float:
    source, size = Scripted(rank.job.name, rank.job.samples), rank.job.batch_size
    with stoker.connect(address, token=token) as cluster:
        while len(cluster.workers()) <= address.count(","):
            time.sleep(0.1)
        cluster.warm(source)
        barrier.wait()
        begins = time.monotonic() + scenario.warm_up
        options = {"shard": (rank.rank, rank.world), "prefetch": rank.prefetch}
        with stoker.Loader(source, size, cluster=cluster, **options) as loader:
            count = 0
            for _ in loader:
                if (now := time.monotonic()) > begins + scenario.seconds:
                    break
                count += now > begins
                time.sleep(rank.step_seconds)
            barrier.wait()
    return count * size / scenario.seconds


def _timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


@contextlib.contextmanager
def _cpu_of(*groups: Any) -> Iterator[list[float]]:
    """The seconds that each group of processes has used, once the block has ended."""
    used = [-sum(map(cpu_seconds, group)) for group in groups]
    yield used
    used[:] = [before + sum(map(cpu_seconds, group)) for before, group in zip(used, groups, strict=True)]
