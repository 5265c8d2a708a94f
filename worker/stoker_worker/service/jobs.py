"""The jobs that a worker keeps warm: who uses them, who sends them, and when they go."""

import logging
import os
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from msgspec.structs import replace

from stoker_protocol.arguments import show
from stoker_protocol.messages.tasks import Broken, Fault, Manifest, Notice, Ready, Report
from stoker_protocol.messages.wire import JobStatus
from stoker_protocol.shipping import imports
from stoker_protocol.shipping.differences import differing
from stoker_protocol.system.loop import Loop
from stoker_worker.server.core import Server
from stoker_worker.server.job_processes import JobProcesses
from stoker_worker.service.code_folders import CodeFolders
from stoker_worker.service.histogram import Histogram
from stoker_worker.service.log import log
from stoker_worker.service.standby import Template, Templates, ids

START_STATES = ("warm", "warming", "cold")
EVICTION_REASONS = ("idle", "memory", "too_large", "replaced", "asked_for")
_UNWANTED_SET_UP_SECONDS = 60.0
# Caches stop growing while the jobs in use hold this share of the memory, so that none is ended for them.
_CACHING_SHARE = 0.85
_CRAMPED = "its cache takes no more samples while the worker's jobs hold nearly all of its --memory"
_SET_UP_SECONDS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1200.0, 3600.0)


class JobUser(Protocol):
    """A trainer's feed, or a preload."""

    preloads: bool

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
    born: float = field(default_factory=time.monotonic)
    used: float = field(default_factory=time.monotonic)
    users: list[JobUser] = field(default_factory=list)
    sender: JobUser | None = None
    payload_bytes: int = 0  # until it has been shipped
    size: int = 0  # its memory when it was last weighed
    folder: Path | None = None  # of its code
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

    def memory(self) -> int:
        return self.processes.memory() + self.payload_bytes


class Jobs:
    def __init__(
        self, loop: Loop, server: Server, *, executors: int, memory: int, idle_seconds: float
    ) -> None:
        self._loop = loop
        self._server = server
        self._executors = executors
        self.memory = memory
        self._idle_seconds = idle_seconds
        self.templates = Templates(loop, server, executors)
        self._folders = CodeFolders()
        self._current: dict[str, WarmJob] = {}  # by digest
        self._all: list[WarmJob] = []  # and the retired ones that are still in use
        self._aliases: dict[str, Manifest] = {}
        self._stock: dict[str, tuple[int, dict[str, str]]] = {}
        self._history: deque[Manifest] = deque(maxlen=64)
        self.starts: Counter[str] = Counter()
        self.evictions: Counter[str] = Counter()
        self.set_up_seconds = Histogram(_SET_UP_SECONDS)
        self._tidy()

    def __iter__(self) -> Iterator[WarmJob]:
        """Those that have not failed, oldest first."""
        return (job for job in self._all if not isinstance(job.processes.verdict, Broken))

    def stock(self, manifest: Manifest, fd: int, env: dict[str, str]) -> None:
        """This job is always started from `fd`, which the caller keeps open."""
        self._stock[manifest.digest()] = fd, env
        # A trainer that does not have the module names the job without its code.
        self._aliases[replace(manifest, code={}).digest()] = manifest

    def join(self, manifest: Manifest, max_age: float | None, user: JobUser) -> WarmJob:
        manifest = self._aliases.get(manifest.digest(), manifest)
        job = self._current.get(manifest.digest())
        stale = job and _why_stale(job, max_age)
        if job and not stale:
            state = "warm" if job.ready else "warming"
            text = f"its job is {state}, and {time.monotonic() - job.born:.1f} s old; refresh() rebuilds it"
        else:
            state, text = "cold", f"its job is cold: {stale or self._difference(manifest)}"
            job, old = self._start(manifest), job
            if old:
                self._retire(old, "replaced")
        self.starts[state] += not user.preloads
        user.notice(Notice(logging.INFO, text))
        job.users.append(user)
        self._ask(job)
        return job

    def leave(self, job: WarmJob, user: JobUser) -> None:
        job.users.remove(user)
        job.used = time.monotonic()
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
        try:
            job.folder = self._folders.make(job.id)
        except OSError as error:
            job.processes.fail(
                Fault(f"has no folder for its code on the worker ({error}): check the worker's TMPDIR")
            )
            return
        job.template.launch(env)
        job.processes.load(fd, code_folder=os.fsencode(job.folder))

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
        self._folders.close()

    def _start(self, manifest: Manifest) -> WarmJob:
        template = self.templates.take(has_env="env" in manifest.parts)
        job = self._current[manifest.digest()] = WarmJob(template, manifest)
        template.on_line = lambda line: self._printed(job, line)
        self._all.append(job)
        self._history.append(manifest)
        # A feed of the table's own, which runs nothing: it sets how many executors there are, and hears how
        # set-up ends.
        self._server.open_feed(next(ids), job.id, -1, self._executors, None, lambda r, _: self._heard(job, r))
        return job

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
            self.set_up_seconds.add(seconds)
            log("job_ready", job=name, digest=digest, seconds=round(seconds, 3))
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
                self.evictions[reason.replace(" ", "_")] += 1
        if job in self._all and not job.users:
            if job.payload_bytes and not isinstance(job.processes.verdict, Broken):
                log("job_evicted", job=job.manifest.name, digest=digest, reason=reason)
            self._end(job)
        for user in list(job.users):
            self._loop.soon(user.retired)

    def _end(self, job: WarmJob) -> None:
        self._all.remove(job)
        job.template.close()
        self._folders.remove(job.id)

    def _tidy(self) -> None:
        # Set-up can eat memory fast.
        self._loop.later(0.1 if any(not job.ready for job in self._all) else 0.25, self._tidy)
        now = time.monotonic()
        for job in self:
            job.size = job.memory()
        sizes = {job: job.size for job in self}
        self._halt_caches(
            sum(size for job, size in sizes.items() if job.users) > _CACHING_SHARE * self.memory
        )
        largest = max(sizes, key=sizes.__getitem__, default=None)
        # Warm jobs do not make way for one that could not fit anyway.
        for job in (
            sorted(sizes, key=lambda job: job.used) if largest and sizes[largest] <= self.memory else ()
        ):
            patience = self._idle_seconds if job.ready else min(self._idle_seconds, _UNWANTED_SET_UP_SECONDS)
            short = sum(sizes.values()) > self.memory
            if not job.users and (short or now - job.used > patience):
                self._retire(job, "memory" if short else "idle")
                del sizes[job]
        if sum(sizes.values()) > self.memory:
            job = max(sizes, key=sizes.__getitem__)
            self.evictions["too_large"] += 1
            job.processes.fail(
                Fault(
                    f"was ended because it holds {sizes[job] >> 20:,} MiB of memory, and the worker has "
                    f"{self.memory >> 20:,} MiB for all its jobs. Raise its --memory, or load less"
                )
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


def _why_stale(job: WarmJob, max_age: float | None) -> str | None:
    began, verdict = job.processes.set_up_began, job.processes.verdict
    # Ranks that refresh together share a set-up that has not begun to read anything.
    if max_age is not None and began is not None and time.monotonic() - began > max_age:
        return "refresh() asked for that"
    if job.folder and job.ready and not all((job.folder / name).exists() for name in job.manifest.code):
        return "its code has been removed from the worker's temporary folder"
    for path, stamp in verdict.stamps.items() if isinstance(verdict, Ready) else ():
        if imports.stamp_of(path) != stamp:
            return f"the worker's own {show(os.fsdecode(path))} has changed"
    return None
