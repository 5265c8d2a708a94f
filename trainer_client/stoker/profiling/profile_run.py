"""The course of one profile. Whatever ends it, the log holds all that happened until then."""

import contextlib
import math
import os
import secrets
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

from stoker.cluster import Cluster, WorkerInfo
from stoker.extension import ClusterOptions, fork_is_safe, wait_for_worker
from stoker.loader import Loader
from stoker.profiling import driver, logbooks
from stoker.profiling.driver import Hung, Taken
from stoker.profiling.logbooks import LocalBook, RemoteBook
from stoker.profiling.request import Request
from stoker.profiling.spans import FRESH, HERE, Log
from stoker_protocol.errors import ClusterError, SourceError, StokerError
from stoker_protocol.inspection import origins, traits
from stoker_protocol.packing import pack, unpack
from stoker_protocol.sources import Cached, Factory, Job, Map
from stoker_worker.profiling import logbook, survey
from stoker_worker.profiling.events import Described, Drawn, Pickling
from stoker_worker.profiling.probe import Plan, Probe, import_all

Book = TypeVar("Book", LocalBook, RemoteBook)

_MAX_WORKERS = 16  # as many as a loader starts with
_READ_SECONDS = 5.0
_AT_HAND = {"__main__", "cloudpickle", "numpy", *origins.EVERYWHERE}


class ProfileRun:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.batch_size = request.batch_size
        self.log = Log()
        self.taken = Taken()
        self.stage = "setup"
        self.failure: StokerError | Hung | None = None
        self.interrupted = False
        self.workers: list[WorkerInfo] = []
        self.bandwidth: float | None = None
        self.restarts = 0
        self.executors = Counter({logbook.cores(): request.workers})  # by the cores that they share
        self._stopped: float | None = None
        self._run = secrets.token_hex(8)
        self._books: list[LocalBook | RemoteBook] = []
        self._cluster: Cluster | None = None
        self._closing = contextlib.ExitStack()

    def run(self) -> None:
        try:
            with self._closing:
                if self.request.named_modules:
                    self._closing.enter_context(_working_directory_on_path())
                self._measure()
        except (StokerError, Hung) as failure:
            self.failure = failure.with_traceback(None)
        except KeyboardInterrupt:
            self.interrupted = True

    def _measure(self) -> None:
        request = self.request
        self._open(LocalBook(self._run, HERE))
        try:
            source = self._surveyed(request.source)
            if request.cluster:
                self.stage = "cluster"
                self._connect(request.cluster)
            self.stage = "setup"
            self._sample(source)
            if not request.cluster and fork_is_safe():
                self._import_afresh()
        finally:
            self._look().settle(self._stopped)

    def _open(self, book: Book) -> Book:
        self._books.append(self._closing.enter_context(contextlib.closing(book)))
        return book

    def _look(self) -> Log:
        for book in self._books:
            try:
                book.read(self.log, _READ_SECONDS)
            except StokerError:  # other workers may serve, and the loader says if none does
                self.log.unheard.add(book.machine)
        return self.log

    def _plan(self, books: list[LocalBook | RemoteBook]) -> Plan:
        request, paths = self.request, tuple(book.path for book in books)
        return Plan(self._run, paths, request.samples, request.seconds, request.timeout)

    def _surveyed(self, source: Any) -> Any:
        """Pickles a source that this process holds. A Map to be shipped comes back with listed keys."""
        if isinstance(source, Cached):
            return Cached(self._surveyed(source.source), source.then, memory=source.memory)
        if isinstance(source, str) or survey.is_builder(source):
            return source
        plan, forks = self._plan(self._books), fork_is_safe()
        shipped_keys = isinstance(source, Map) and (self.request.cluster or not forks)
        if shipped_keys and not forks and traits.is_one_shot(source.keys):
            raise SourceError("the Map's keys are an iterator, which a profile would use up: pass a list")

        def weigh() -> None:
            with contextlib.closing(plan.recorder(stacks=False)) as recorder:
                survey.weigh(recorder, source)

        def draw() -> None:
            with contextlib.closing(plan.recorder(stacks=False)) as recorder, contextlib.suppress(Exception):
                survey.describe(recorder, source, None, factory=False)
                keys = survey.first_keys(recorder, source, plan.samples, plan.seconds)
                recorder.pen.write(Drawn(recorder.pid, pack(keys, for_workers=True)))

        if not forks:
            weigh()
        elif problem := survey.in_fork(weigh, plan.timeout):
            with contextlib.closing(plan.recorder(stacks=False)) as recorder:
                recorder.pen.write(Pickling(recorder.pid, time.monotonic(), [], problem))
        if not shipped_keys:
            return source
        problem = survey.in_fork(draw, plan.seconds + plan.timeout) if forks else draw()  # type: ignore[func-returns-value]
        if not (drawn := self._look().notes(Drawn)):
            why = problem or next(
                (f"raised {span.error}" for span in self.log.failed[-1:]), "cannot be pickled"
            )
            raise SourceError(f"the Map's keys cannot be sent to the workers: drawing them {why}")
        return Map(unpack(drawn[0].keys), source.fn)

    def _connect(self, cluster_options: ClusterOptions) -> None:
        with Cluster(cluster_options) as whole:
            wait_for_worker(whole)
            self.workers = [worker for worker in whole.workers() if not worker.draining][:_MAX_WORKERS]
            if not self.workers:
                raise ClusterError(f"no worker of {whole.address} takes jobs: see `stoker connect`")
            addresses = [worker.address for worker in self.workers]
            bare = cluster_options.only(addresses, timeout=_READ_SECONDS, outage_timeout=_READ_SECONDS)
            plain = self._closing.enter_context(Cluster(bare))
        ship = cluster_options.ship + self.request.named_modules
        self._cluster = self._closing.enter_context(Cluster(bare._replace(ship=ship)))
        self._closing.callback(logbooks.evict, plain, logbooks.source_of(self._run))
        books = [self._open(RemoteBook(self._run, bare, address)) for address in addresses]
        for book, worker in zip(books, self.workers, strict=True):
            self.executors[book.open(max(self.request.timeout, 6 * _READ_SECONDS))] += worker.executors
        self.bandwidth = logbooks.bandwidth(self._run, plain, len(books), 2 * _READ_SECONDS)

    def _sample(self, source: Any) -> None:
        # Workers keep a job out of their metrics by this name.
        request, probe = self.request, Probe(self._plan(self._books), f"profile of {self.request.name}")
        factory = Factory(probe, (Job(source, request.collate, request.worker_init, request.env),))
        worker_init = probe.initialise_executor if request.worker_init else None
        job: dict[str, Any] = {"key": self._run, "worker_init": worker_init, "env": request.env}
        if self._cluster:
            self._closing.callback(logbooks.evict, self._cluster, factory, **job)
        job |= {"cluster": self._cluster, "workers": request.workers, "name": request.name, "shard": (0, 1)}
        loader = self._closing.enter_context(Loader(factory, request.batch_size, **job))
        try:
            driver.await_set_up(loader, request, self._look)
        except (ValueError, StokerError):
            if not any(each.endless or each.bucketed for each in self._look().notes(Described)):
                raise
        # Only set-up can tell which arguments it takes. The key has the next loader share that set-up.
        for described in self._look().notes(Described)[:1]:
            if described.kind in ("indexed", "pipeline"):
                self.batch_size = None if described.bucketed else request.batch_size
                job |= {"shuffle": True, "steps": math.inf if described.endless else None}
                loader = self._closing.enter_context(Loader(factory, self.batch_size, **job))
                driver.await_set_up(loader, request, self._look)
        self.stage = "samples"
        try:
            driver.take_batches(loader, request, self.taken, self._look)
        finally:
            self._stopped = time.monotonic()
            self.restarts = loader.stats()["restarts"]
            loader.close()

    def _import_afresh(self) -> None:
        """A fork does not repeat what this process has imported, so that is timed apart."""
        needed = [*self.request.named_modules, getattr(self.request.source, "__module__", None)]
        needed += [module for pickling in self._look().notes(Pickling) for module in pickling.modules]
        modules = [
            module
            for module in dict.fromkeys(needed)
            if module and module in sys.modules and module.partition(".")[0] not in _AT_HAND
        ]
        if modules:
            self.log.settle(self._stopped)
            self._stopped = None
            source = Factory(import_all, (self._plan([self._open(LocalBook(self._run, FRESH))]), modules))
            with (
                Loader(source, workers=1, start="spawn", shard=(0, 1), env=self.request.env) as loader,
                contextlib.suppress(StokerError, Hung),  # the source works without it
            ):
                driver.await_set_up(loader, self.request, self._look)


@contextlib.contextmanager
def _working_directory_on_path() -> Iterator[None]:
    """First, as `python -m` has it."""
    folder = os.getcwd()
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
