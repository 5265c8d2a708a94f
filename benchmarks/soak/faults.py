"""The faults, dealt from a shuffled deck so that every kind has its turn."""

import contextlib
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import psutil

from benchmarks.pool import send
from benchmarks.soak.members import Member, Trainer, Worker

# After one second a worker's tasks go to others, and after ten it is dialled again.
FREEZE_SECONDS = (0.5, 2.0, 4.0, 12.0)
ABSENCE_SECONDS = (0.0, 1.0, 3.0)
# A loader gives a worker up whose template keeps dying, for five minutes.
TEMPLATE_REST_SECONDS = 330.0

M = TypeVar("M", bound=Member)
# A fault under way. It yields the seconds to pass before it goes on, and nothing if it has no victim.
Steps = Iterator[float]


class Faults:
    def __init__(self, seed: int, workers: Sequence[Worker], trainers: Sequence[Trainer]) -> None:
        self.dealt: Counter[str] = Counter()
        self.victim: Member | None = None
        self._random = random.Random(seed)
        self._workers = workers
        self._trainers = trainers
        self._template_killed: dict[Worker, float] = {}
        self._deck: list[str] = []
        self._kinds: dict[str, Callable[[], Steps]] = {
            "worker killed": lambda: self._replace(self._workers, Member.kill),
            "worker drained": lambda: self._replace(self._workers, Member.stop),
            "worker frozen": lambda: self._freeze(self._workers),
            "template killed": self._kill_template,
            "worker's executor killed": lambda: self._kill_executor(self._workers),
            "trainer's executor killed": lambda: self._kill_executor(self._trainers),
            "trainer killed": lambda: self._replace(self._trainers_under_way(), Member.kill),
            "trainer stopped": lambda: self._replace(self._trainers_under_way(), Member.stop),
            "trainer frozen": lambda: self._freeze(self._trainers),
        }

    def deal(self) -> tuple[str, Steps]:
        if not self._deck:
            self._deck = self._random.sample(list(self._kinds), len(self._kinds))
        kind = self._deck.pop()
        self.victim = None
        return kind, self._kinds[kind]()

    def _trainers_under_way(self) -> list[Trainer]:
        return [trainer for trainer in self._trainers if trainer.is_under_way()]

    def _choose(self, members: Sequence[M]) -> M | None:
        self.victim = chosen = self._random.choice(members) if members else None
        return chosen

    def _replace(self, members: Sequence[Member], end: Callable[[Member], None]) -> Steps:
        if member := self._choose([member for member in members if member.mortal]):
            end(member)
            yield self._random.choice(ABSENCE_SECONDS)
            member.start()
            if isinstance(member, Worker):
                member.address()

    def _freeze(self, members: Sequence[Member]) -> Steps:
        """With all that it started, as when its machine hangs."""
        if member := self._choose(members):
            member.process.send_signal(signal.SIGSTOP)
            family = member.family()
            send(family, signal.SIGSTOP)
            yield self._random.choice(FREEZE_SECONDS)
            send(family, signal.SIGCONT)

    def _kill_executor(self, members: Sequence[Member]) -> Steps:
        if executor := self._an_executor(members):
            send([executor], signal.SIGKILL)
            yield 0.0

    def _kill_template(self) -> Steps:
        now = time.monotonic()
        tired = {worker for worker, at in self._template_killed.items() if now - at < TEMPLATE_REST_SECONDS}
        if executor := self._an_executor([worker for worker in self._workers if worker not in tired]):
            assert isinstance(self.victim, Worker)
            self._template_killed[self.victim] = now
            with contextlib.suppress(psutil.NoSuchProcess):
                template = executor.parent()
                if template in self.victim.family():  # or else the executor has just become an orphan
                    template.kill()
            yield 0.0

    def _an_executor(self, members: Sequence[Member]) -> psutil.Process | None:
        executors = {member: found for member in members if (found := member.executors())}
        member = self._choose(list(executors))
        return self._random.choice(executors[member]) if member else None
