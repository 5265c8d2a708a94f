"""What all sessions of a worker share."""

import platform
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from stoker_protocol.messages import mismatch, wire
from stoker_protocol.version import RELEASE
from stoker_worker.server.core import Server
from stoker_worker.service.jobs import Jobs
from stoker_worker.service.log import log_refusal, logged
from stoker_worker.service.result_ring import Budget
from stoker_worker.service.usage import Usage

ERROR_KINDS = ("sample", "forgiven", "job", "internal")


class TrainerSession(Protocol):
    """What the worker asks of each session."""

    budget: Budget

    @property
    def feeding(self) -> bool: ...

    @property
    def idle(self) -> bool: ...

    def ping(self) -> None: ...

    def drain(self) -> None: ...

    def close(self, reason: str) -> None: ...


@dataclass
class WorkerState:
    name: str
    server: Server
    jobs: Jobs
    executors: int
    memory: int
    compiled: bool = True
    sessions: list[TrainerSession] = field(default_factory=list)
    draining: bool = False
    usage: Usage = field(default_factory=Usage)

    def errors(self) -> Counter[str]:
        return self.usage.errors + Counter(job=logged["job_failed"], internal=logged["internal_error"])

    def activity(self) -> wire.Activity:
        return wire.Activity(
            loaders=self.usage.statuses(),
            backlog=self.server.backlog(),
            memory=sum(job.size for job in self.jobs),
            memory_limit=self.jobs.memory,
            crashes=self.server.restarts["crash"] + self.server.restarts["timeout"],
            errors=self.errors().total(),
            caches={
                job.manifest.digest(): size for job in self.jobs if (size := job.processes.cache_bytes())
            },
        )

    def answer(self, hello: wire.Hello) -> wire.Welcome | wire.Refusal:
        python = platform.python_version()
        common = set(hello.versions) & set(wire.VERSIONS)
        if not common:
            ours, theirs = (
                " or ".join(map(str, each[:8])) or "none" for each in (wire.VERSIONS, hello.versions)
            )
            reason = (
                f"runs Stoker {RELEASE} with protocol {ours}, and the trainer has {theirs}: {mismatch.ADVICE}"
            )
        elif wire.python_minor(hello.python) != wire.python_minor(python):
            reason = (
                f"runs Python {python}, and the trainer {hello.python[:20]}. Shipped code needs the same "
                f"minor version: run the worker on Python {wire.python_minor(hello.python[:20])}"
            )
        elif self.draining:
            return wire.Refusal("is draining", "later")
        else:
            return wire.Welcome(
                max(common),
                RELEASE,
                python,
                self.name,
                self.executors,
                compiled=self.compiled,
                chains=True,
                packages=True,
            )
        log_refusal("mismatch", f"the worker {reason}")
        return wire.Refusal(reason, "mismatch")
