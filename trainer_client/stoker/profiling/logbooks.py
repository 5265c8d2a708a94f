"""The trainer's way to the logbook on this machine, and to that on each worker."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

from stoker.cluster import Cluster
from stoker.extension import ClusterOptions
from stoker.loader import Loader
from stoker.profiling.spans import Log
from stoker_protocol.errors import ClusterError, SourceError, StokerError
from stoker_protocol.sources import Factory
from stoker_worker.profiling.logbook import BALLAST, CORES, Cores, Logbook, Opener

# A worker of release 0.1 counts the profiler's cold starts, and StokerRepeatedColdStarts knows it by this.
LOADER_NAME = "stoker profile"
_BANDWIDTH_SECONDS = 0.5
_IN_FLIGHT = 8  # batches from each worker: more would clog a slow link for what comes next


class LocalBook:
    def __init__(self, run: str, machine: str) -> None:
        self._book = Logbook(run, False)
        self.machine = machine
        self._offset = 0
        self.path = self._book.path

    def read(self, log: Log, patience: float) -> None:
        more = True
        while more:
            *_, chunk, more = self._book.read(self._offset)
            self._offset += len(chunk)
            log.feed(self.machine, chunk, 0.0)

    def close(self) -> None:
        self._book.close()


class RemoteBook:
    """The logbook is a job of its own on the worker, so that it outlives the job that it is about."""

    def __init__(self, run: str, cluster_options: ClusterOptions, address: str) -> None:
        self.machine = address
        self._wanted = [0]  # the sampler, which is read only at iter()
        self._offset = 0
        self._clock_offset = 0.0
        self._quickest = math.inf
        self.path = ""
        with Cluster(cluster_options.only([address])) as worker:
            self._loader = Loader(
                source_of(run), None, sampler=self._wanted, cluster=worker, shard=(0, 1), name=LOADER_NAME
            )

    def read(self, log: Log, patience: float) -> None:
        more = True
        while more:
            chunk, more = self._ask(patience)
            self._offset += len(chunk)
            log.feed(self.machine, chunk, self._clock_offset)

    def open(self, patience: float) -> Cores:
        """Waits for the job, and compares clocks by the quickest of some round trips."""
        try:
            for _ in range(4):
                self._ask(patience, syncing=True)
            return Cores(*self._answer(CORES, patience))
        except SourceError as error:
            reason = str(error).partition("\n")[0]
            raise ClusterError(f"worker {self.machine} cannot run the profiler. {reason}") from None

    def close(self) -> None:
        self._loader.close()

    def _ask(self, patience: float, *, syncing: bool = False) -> tuple[bytes, bool]:
        asked = time.monotonic()
        self.path, clock, chunk, more = self._answer(self._offset, patience)
        trip = time.monotonic() - asked
        if syncing and trip < self._quickest:
            self._quickest, self._clock_offset = trip, asked + trip / 2 - clock
        return chunk, more

    def _answer(self, key: int, patience: float) -> Any:
        self._wanted[0] = key
        answers = iter(self._loader)
        try:
            self._loader.block_till_ready_async_prefetch(patience)
        except TimeoutError:
            raise ClusterError(
                f"worker {self.machine} has not answered the profiler in {patience:g} s. Is it overloaded?"
            ) from None
        return next(answers)


def source_of(run: str) -> Factory:
    return Factory(Opener(), (run,))


def bandwidth(run: str, cluster: Cluster, workers: int, patience: float) -> float | None:
    """Bytes a second from all workers together. None if too little came in time to tell."""
    keys, prefetch = itertools.repeat(BALLAST), _IN_FLIGHT * workers
    with Loader(
        source_of(run), sampler=keys, cluster=cluster, prefetch=prefetch, shard=(0, 1), name=LOADER_NAME
    ) as loader:
        arrivals = _arrivals(loader, patience)
        # The first batches go without a layout, and wait for the others' connections.
        started, size, ended = next(itertools.islice(arrivals, 1, None), (0.0, 0))[0], 0, 0.0
        for count, (ended, batch_bytes) in enumerate(arrivals, 1):
            size += batch_bytes
            if count > 3 and ended - started > _BANDWIDTH_SECONDS:
                break
    return size / (ended - started) if size else None


def _arrivals(loader: Loader, patience: float) -> Iterator[tuple[float, int]]:
    batches, deadline = iter(loader), time.monotonic() + patience
    with contextlib.suppress(TimeoutError):
        while (left := deadline - time.monotonic()) > 0:
            loader.block_till_ready_async_prefetch(left)
            size = next(batches).nbytes
            yield time.monotonic(), size


def evict(cluster: Cluster, source: Any, **job: Any) -> None:
    """A worker that is gone has dropped it anyway."""
    with contextlib.suppress(StokerError):
        cluster.evict(source, **job)
