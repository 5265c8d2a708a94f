"""What all sessions of a worker share."""

import platform
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stoker_protocol import wire
from stoker_worker.server import Server
from stoker_worker.service.events import log_refusal, logged
from stoker_worker.service.jobs import Jobs
from stoker_worker.service.ledger import Ledger

if TYPE_CHECKING:
    from stoker_worker.service.session import Session

ERROR_KINDS = ("sample", "forgiven", "job", "internal")


@dataclass
class Host:
    name: str
    server: Server
    jobs: Jobs
    executors: int
    memory: int
    compiled: bool = True
    sessions: list["Session"] = field(default_factory=list)
    draining: bool = False
    ledger: Ledger = field(default_factory=Ledger)

    def errors(self) -> Counter[str]:
        return self.ledger.errors + Counter(job=logged["job_failed"], internal=logged["internal_error"])

    def activity(self) -> wire.Activity:
        return wire.Activity(
            loaders=self.ledger.statuses(),
            backlog=self.server.backlog(),
            memory=sum(job.size for job in self.jobs),
            memory_limit=self.jobs.memory,
            crashes=self.server.restarts["crash"] + self.server.restarts["timeout"],
            errors=self.errors().total(),
            caches={job.manifest.digest(): size for job in self.jobs if (size := job.pool.cache_bytes())},
        )

    def answer(self, hello: wire.Hello) -> wire.Welcome | wire.Refusal:
        python = platform.python_version()
        common = set(hello.versions) & set(wire.VERSIONS)
        if not common:
            reason = f"runs Stoker {wire.RELEASE}, with another protocol: install one release on both sides"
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
                wire.RELEASE,
                python,
                self.name,
                self.executors,
                shares=True,
                compiled=self.compiled,
            )
        log_refusal("mismatch", f"the worker {reason}")
        return wire.Refusal(reason, "mismatch")
