"""The jobs that a worker keeps warm: who uses them, who sends them, and when they go."""

import contextlib
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from msgspec.structs import replace

from stoker_protocol.arguments import show
from stoker_protocol.messages.tasks import Broken, Fault, Manifest, Notice, Ready, Report
from stoker_protocol.messages.wire import JobStatus
from stoker_protocol.shipping import imports, job_sections
from stoker_protocol.shipping.differences import differing
from stoker_protocol.system.loop import Loop
from stoker_worker.process import environment
from stoker_worker.server.core import Server
from stoker_worker.server.job_processes import JobProcesses
from stoker_worker.service import eviction, package_store
from stoker_worker.service.container_memory import ContainerMemory
from stoker_worker.service.file_store import FileStore, Folder, Steps, Writing
from stoker_worker.service.histogram import Histogram
from stoker_worker.service.job_packages import JobPackages, Supplier
from stoker_worker.service.log import log
from stoker_worker.service.package_store import PackageStore
from stoker_worker.service.standby import Template, Templates, ids
from stoker_worker.service.usage import is_profilers
from stoker_worker.service.weighing import Weighing

START_STATES = ("warm", "warming", "cold")
EVICTION_REASONS = ("idle", "memory", "too_large", "replaced", "asked_for", "disk")
DEFAULT_DISK = 8 << 30
_GROWTH_LOOKS = 10
# Between looks at the container's memory: near its limit, and otherwise.
_GUARD_SECONDS = 0.01, 0.05
# The kernel takes a moment to get a killed job's memory back.
_FREEING_SECONDS = 0.5
_UNWANTED_SET_UP_SECONDS = 60.0
# Caches stop growing while the jobs in use hold this share of the memory, so that none is ended for them.
_CACHING_SHARE = 0.85
_CRAMPED = "its cache takes no more samples while the worker's jobs hold nearly all of its --memory"
_SET_UP_SECONDS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1200.0, 3600.0)


class JobUser(Protocol):
    """A trainer's feed, or a preload."""

    preloads: bool
    priority: float
    author: str

    def notice(self, notice: Notice) -> None: ...

    def retired(self) -> None:
        """Its job has been evicted, replaced or has failed, and takes no new users."""


@runtime_checkable
class Sender(Protocol):
    """A user that has the job. A preload's is in stock."""

    def send_job(self) -> None:
        """Ends in a call of `Jobs.shipped`, or of `leave`."""


@dataclass(eq=False)
class WarmJob:
    template: Template
    manifest: Manifest
    packages: JobPackages
    users: list[JobUser]
    replacing: list[str]  # the modules of which it wants the trainer's copy
    born: float = field(default_factory=time.monotonic)
    used: float = field(default_factory=time.monotonic)
    sender: JobUser | None = None
    payload_bytes: int = 0  # until it has been shipped
    size: int = 0  # its memory when it was last weighed
    # By the rough count, of late.
    sizes: deque[int] = field(default_factory=lambda: deque([0], _GROWTH_LOOKS))
    folder: Folder | None = None  # of its code
    closing: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    # Who have used it and have not edited it since, each with the manifest that it last came with.
    authors: dict[str, Manifest] = field(default_factory=dict)
    replaced_by: str | None = None
    last_priority: float = 1.0
    cramped: bool = False  # its cache has been halted at some time

    @property
    def id(self) -> int:
        return self.template.id

    @property
    def processes(self) -> JobProcesses:
        return self.template.processes

    @property
    def ready(self) -> bool:
        return isinstance(self.processes.verdict, Ready)

    @property
    def preloaded(self) -> bool:
        return any(user.preloads for user in self.users)

    @property
    def priority(self) -> float:
        return max((user.priority for user in self.users), default=self.last_priority)

    @property
    def growth(self) -> int:
        return self.unweighed() - min(self.sizes)

    @property
    def folders(self) -> list[Folder]:
        return [*filter(None, [self.folder]), *self.packages.folders]

    def unweighed(self) -> int:
        return self.processes.rough_memory() + self.processes.cache_bytes()

    def memory(self) -> int:
        return self.processes.memory() + self.payload_bytes


class Jobs:
    def __init__(
        self,
        loop: Loop,
        server: Server,
        *,
        executors: int,
        memory: int,
        idle_seconds: float,
        disk: int = DEFAULT_DISK,
        packages: bool = True,
    ) -> None:
        self._loop = loop
        self._server = server
        self._executors = executors
        self.memory = memory
        self._idle_seconds = idle_seconds
        self.templates = Templates(loop, server, executors)
        self.files = FileStore(disk, self._evict_for_disk)
        self._packages = PackageStore(self.files, memory, enabled=packages)
        self._weighing = Weighing(loop)
        self._container = ContainerMemory()
        self._freed: list[tuple[float, int]] = []  # when, and how much
        self._current: dict[str, WarmJob] = {}  # by digest
        self._all: list[WarmJob] = []  # and the retired ones that are still in use
        self._aliases: dict[str, Manifest] = {}
        self._stock: dict[str, tuple[int, dict[str, str]]] = {}
        self._history: deque[Manifest] = deque(maxlen=64)
        self.starts: Counter[str] = Counter()
        self.evictions: Counter[str] = Counter()
        self.set_up_seconds = Histogram(_SET_UP_SECONDS)
        self._tidy()
        if self._container:
            self._guard()

    def __iter__(self) -> Iterator[WarmJob]:
        """Those that have not failed, oldest first."""
        return (job for job in self._all if not isinstance(job.processes.verdict, Broken))

    def stock(self, manifest: Manifest, fd: int, env: dict[str, str]) -> None:
        """This job is always started from `fd`, which the caller keeps open."""
        self._stock[manifest.digest()] = fd, env
        # A trainer that does not have the module names the job without its code.
        self._aliases[replace(manifest, code={}).digest()] = manifest

    def join(
        self, manifest: Manifest, max_age: float | None, user: JobUser, stamps: dict[str, str] | None = None
    ) -> WarmJob:
        """`stamps` are those of the user's packages, where it has found that they matter."""
        manifest = self._aliases.get(manifest.digest(), manifest)
        job = self._current.get(manifest.digest())
        stale = job and _why_stale(job, max_age, stamps or {}, user)
        if job and not stale:
            state = "warm" if job.ready else "warming"
            text = f"its job is {state}, and {time.monotonic() - job.born:.1f} s old; refresh() rebuilds it"
        else:
            state, text = "cold", f"its job is cold: {stale or self._difference(manifest)}"
            job, old = self._start(manifest), job
            if old:
                self._retire(old, "replaced")
        self.starts[state] += not (user.preloads or is_profilers(manifest.name))
        user.notice(Notice(logging.INFO, text))
        job.users.append(user)
        self._note_author(job, user.author, manifest)
        job.packages.users_changed()
        self._ask(job)
        return job

    def leave(self, job: WarmJob, user: JobUser) -> None:
        job.users.remove(user)
        job.used, job.last_priority = time.monotonic(), user.priority
        job.packages.users_changed()
        if not job.users:
            self._count_bytecode(job)
        if job.sender is user:
            job.sender = None
            self._ask(job)
        if not job.users and (not job.payload_bytes or self._current.get(job.manifest.digest()) is not job):
            self._retire(job, "unwanted")

    def shipped(self, job: WarmJob, fd: int, env: dict[str, str]) -> None:
        """`fd` stays the caller's."""
        if job.payload_bytes or job not in self._all:
            return
        job.payload_bytes = os.fstat(fd).st_size
        log("job_started", job=job.manifest.name, digest=job.manifest.digest(), bytes=job.payload_bytes)
        job.packages.first_on_path = list(map(os.fsdecode, environment.python_path(env)))
        if not job.replacing:
            job.template.launch(env)
        payload = open(os.dup(fd), "rb", buffering=0)  # noqa: SIM115 (until the template has it)
        job.closing.callback(payload.close)

        def write() -> Steps[None]:
            job.folder = Folder(self.files, str(job.id))
            yield from job.folder.add_code(job_sections.code_in(payload.fileno()))

        def written(failure: str) -> None:
            if failure:
                job.processes.fail(Fault(f"has no place for its code: {failure}"))
            elif job.replacing:
                job.packages.replace(job.replacing, load)
            else:
                load(b"")

        def load(packages: bytes) -> None:
            assert job.folder
            job.template.launch(env, packages)
            with payload, open(job.packages.listen(), "rb", buffering=0) as questions:
                job.processes.load(
                    payload.fileno(), questions.fileno(), code_folder=os.fsencode(job.folder.path)
                )

        job.closing.callback(Writing(self._loop, write(), written).cancel)

    def evict(self, manifest: Manifest) -> bool:
        job = self._current.get(self._aliases.get(manifest.digest(), manifest).digest())
        if job:
            self._retire(job, "asked for")
        return job is not None

    def statuses(self) -> list[JobStatus]:
        now = time.monotonic()
        return [
            JobStatus(
                name=job.manifest.name,
                digest=digest,
                ready=job.ready,
                age=now - job.born,
                loaders=sum(not user.preloads for user in job.users),
                memory=job.memory(),
                preloaded=job.preloaded,
            )
            for digest, job in self._current.items()
        ]

    def close(self) -> None:
        self._current.clear()
        while self._all:
            self._end(self._all[-1])
        self.templates.close()
        self.files.folders.close()

    def _start(self, manifest: Manifest) -> WarmJob:
        replacing = package_store.differing_here(manifest.packages)
        template = self.templates.take(fresh="env" in manifest.parts or bool(replacing))
        users: list[JobUser] = []
        packages = JobPackages(self._loop, self._packages, template, users)
        job = self._current[manifest.digest()] = WarmJob(template, manifest, packages, users, replacing)
        template.on_line = lambda line: self._printed(job, line)
        self._all.append(job)
        self._history.append(manifest)
        # A feed of the table's own, which runs nothing: it sets how many executors there are, and hears how
        # set-up ends.
        self._server.open_feed(next(ids), job.id, -1, self._executors, None, lambda r, _: self._heard(job, r))
        return job

    def _note_author(self, job: WarmJob, author: str, manifest: Manifest) -> None:
        """One job replaces at most one: the others of its name may be splits that the run has yet to open."""
        known = author in job.authors
        job.authors[author], job.replaced_by = manifest, None
        edited = [
            old
            for old in self._all
            if author in old.authors and eviction.is_edit(old.authors[author], manifest)
        ]
        if edited and not known:
            old = min(edited, key=lambda each: each.used)
            del old.authors[author]
            old.replaced_by = None if old.authors else author

    def _ask(self, job: WarmJob) -> None:
        if stocked := self._stock.get(job.manifest.digest()):
            self._loop.soon(lambda: self.shipped(job, *stocked))
        elif not job.payload_bytes and job.sender is None:
            sender = job.sender = next((user for user in job.users if isinstance(user, Sender)), None)
            if sender is not None:
                self._loop.soon(lambda: sender.send_job() if job.sender is sender else None)

    def _heard(self, job: WarmJob, report: Report) -> None:
        name, digest = job.manifest.name, job.manifest.digest()
        if job.template.output:
            job.template.output.read()
        if isinstance(report, Ready):
            seconds = time.monotonic() - job.born
            if not is_profilers(name):
                self.set_up_seconds.add(seconds)
            log("job_ready", job=name, digest=digest, seconds=round(seconds, 3))
            self._loop.later(0.1, lambda: self._count_bytecode(job))
        elif isinstance(report, Broken):
            fault = report.fault
            log(
                "job_failed",
                "error",
                job=name,
                digest=digest,
                reason=fault.summary,
                traceback=fault.traceback,
            )
            self._loop.soon(lambda: self._retire(job, "failed"))

    def _printed(self, job: WarmJob, line: str) -> None:
        log("job_output", job=job.manifest.name, text=line)
        for user in job.users:
            user.notice(Notice(logging.WARNING, line))

    def _retire(self, job: WarmJob, reason: str) -> None:
        digest = job.manifest.digest()
        if self._current.get(digest) is job:
            del self._current[digest]
            if job.payload_bytes and not isinstance(job.processes.verdict, Broken):
                self.evictions[reason.replace(" ", "_")] += not is_profilers(job.manifest.name)
        if job in self._all and not job.users:
            if job.payload_bytes and not isinstance(job.processes.verdict, Broken):
                log("job_evicted", job=job.manifest.name, digest=digest, reason=reason)
            self._end(job)
        for user in list(job.users):
            self._loop.soon(user.retired)

    def _end(self, job: WarmJob) -> None:
        self._all.remove(job)
        job.template.close()
        job.closing.close()
        job.packages.close()
        if job.folder:
            job.folder.close()

    def _idle(self) -> list[WarmJob]:
        """The first to go comes first."""
        return eviction.idle_in_order(job for job in self if not job.users)

    def _count_bytecode(self, job: WarmJob) -> None:
        for folder in job.folders if job in self._all else ():
            folder.count_bytecode()

    def _evict_for_disk(self) -> bool:
        # One that is not ready may be the very job that is being written.
        job = next((job for job in self._idle() if job.ready and not job.packages.writing), None)
        package = min(self._packages.unused(), key=lambda package: package.used, default=None)
        if job and (package is None or job.replaced_by is not None or job.used < package.used):
            self._retire(job, "disk")
        elif package:
            self._packages.drop(package)
        return bool(job or package)

    def _tidy(self) -> None:
        # Set-up can eat memory fast.
        self._loop.later(0.1 if any(not job.ready for job in self._all) else 0.25, self._tidy)
        self._drop_unused()
        while self.files.used > self.files.limit and self._evict_for_disk():
            pass
        for job in self:
            job.size = job.memory()
            if self._container:
                job.sizes.append(job.unweighed())
        self._weighing.look([job.processes for job in self if job.ready])
        self._halt_caches(sum(job.size for job in self if job.users) > _CACHING_SHARE * self.memory)
        # Warm jobs do not make way for one that could not fit anyway.
        for job in self._idle() if all(job.size <= self.memory for job in self) else ():
            if sum(each.size for each in self) > self.memory:
                self._retire(job, "memory")
        if sum(job.size for job in self) > self.memory:
            job = eviction.over_the_bound(list(self), self.memory)
            limit = f"the worker has {self.memory >> 20:,} MiB for all its jobs"
            job.processes.fail(self._ended_for_memory(job, limit, "its --memory"))

    def _drop_unused(self) -> None:
        now = time.monotonic()
        for job in eviction.long_replaced(self._idle()):
            self._retire(job, "replaced")
        for job in self._idle():
            patience = self._idle_seconds if job.ready else min(self._idle_seconds, _UNWANTED_SET_UP_SECONDS)
            if now - job.used > patience:
                self._retire(job, "idle")
        for package in self._packages.unused():
            if now - package.used > self._idle_seconds:
                self._packages.drop(package)

    def _guard(self) -> None:
        """Frees memory before the kernel would kill the container, and with it every job."""
        shortfall, now = self._container.shortfall() if self._all else 0, time.monotonic()
        self._loop.later(_GUARD_SECONDS[not (self._all and self._container.tight)], self._guard)
        self._freed = [(when, size) for when, size in self._freed if now - when < _FREEING_SECONDS]
        shortfall -= sum(size for _, size in self._freed)
        for job in self._idle() if shortfall > 0 else ():
            if shortfall > 0:
                shortfall -= job.size
                self._freed.append((now, job.size))
                self._retire(job, "memory")
        for job in eviction.near_the_limit(list(self), shortfall) if shortfall > 0 else ():
            job.size = job.memory()
            self._freed.append((now, job.size))
            limit = (
                f"the worker's container is about to reach its limit of {self._container.limit >> 20:,} MiB"
            )
            job.processes.abort(self._ended_for_memory(job, limit, "that limit"))

    def _ended_for_memory(self, job: WarmJob, limit: str, setting: str) -> Fault:
        self.evictions["too_large"] += 1
        outranked = job.size <= self.memory and any(other.priority > job.priority for other in self)
        rank = f". Its priority of {job.priority:g} is below another job's" * outranked
        return Fault(
            f"was ended because it holds {job.size >> 20:,} MiB of memory, and {limit}{rank}. "
            f"Raise {setting}, or load less"
        )

    def _halt_caches(self, halted: bool) -> None:
        for job in self:
            if job.processes.halt_cache(halted) and halted and not job.cramped:
                job.cramped = True
                for user in list(job.users):
                    user.notice(Notice(logging.WARNING, _CRAMPED))

    def _difference(self, new: Manifest) -> str:
        if any(old.digest() == new.digest() for old in self._history):
            return "the same job was here before, and has been evicted or has failed"
        old = next((old for old in reversed(self._history) if old.name == new.name), None)
        if old is None:
            return f"the worker has had no job named {show(new.name)}"
        files = sorted(name for name in old.code | new.code if old.code.get(name) != new.code.get(name))
        parts = sorted(name for name in old.parts | new.parts if old.parts.get(name) != new.parts.get(name))
        code = [f"code ({', '.join(files[:5])}{', ...' * (len(files) > 5)})"] if files else []
        where = (
            differing(old.attributes, new.attributes)
            if parts and ("key" in old.parts) == ("key" in new.parts)
            else ""
        )
        return f"it differs from the last job of that name in its {' and '.join(code + parts)}{where}"


def _why_stale(job: WarmJob, max_age: float | None, stamps: dict[str, str], user: JobUser) -> str | None:
    began, verdict = job.processes.set_up_began, job.processes.verdict
    # Ranks that refresh together share a set-up that has not begun to read anything.
    if max_age is not None and began is not None and time.monotonic() - began > max_age:
        return "refresh() asked for that"
    if other := [name for name, stamp in job.packages.stamps.items() if stamps.get(name, stamp) != stamp]:
        return f"it has another copy of {show(other[0])} than the trainer"
    if isinstance(user, Supplier) and (found := sorted(filter(user.has_installed, job.packages.missed))):
        return f"it went without {show(found[0])}, which the trainer has"
    if job.ready and not all(folder.is_intact() for folder in job.folders):
        return "its code has been removed from the worker's temporary folder, or changed there"
    for path, stamp in verdict.stamps.items() if isinstance(verdict, Ready) else ():
        if imports.stamp_of(path) != stamp:
            return f"the worker's own {show(os.fsdecode(path))} has changed"
    return None
