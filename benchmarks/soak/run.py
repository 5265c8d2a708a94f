"""One soak from start to end: starts the members, deals faults, watches, and looks for what is left."""

import contextlib
import os
import resource
import secrets
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.pool import send, wait_for
from benchmarks.soak import corpus
from benchmarks.soak.cast import CORPUS, MIX, TRAINERS
from benchmarks.soak.faults import Faults
from benchmarks.soak.gauges import Gauges
from benchmarks.soak.members import Failure, Member, Trainer, Worker
from benchmarks.soak.sources import EXECUTOR_NAME
from benchmarks.tree import Tree

CALM_SECONDS = 7.0  # between faults
SAMPLE_SECONDS = 5.0
GRACE_SECONDS = 5.0  # for the last processes to notice that their owner has gone
# Left alone, UCX would listen on every interface.
LOOPBACK_UCX = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
# A store that is still filling would look like a leak.
SOON_FULL = {"STOKER_SHARE_MEMORY": str(8 << 20)}


class Soak:
    def __init__(self, trainers: Sequence[str], seed: int, folder: Path) -> None:
        self._names = trainers
        self._seed = seed
        self._folder = folder
        self._env = LOOPBACK_UCX | SOON_FULL | {"STOKER_TOKEN": secrets.token_urlsafe(32)}
        Tree()  # orphans stay among our descendants from here on
        self._sampled = 0.0
        self.workers: list[Worker] = []
        self.trainers: list[Trainer] = []
        self.faults = Faults(seed, self.workers, self.trainers)
        self.gauges = Gauges()
        self.failures: list[str] = []
        self.seconds = 0.0
        self.cores = 0.0

    @property
    def members(self) -> list[Member]:
        return [*self.trainers, *self.workers]

    def run(self, seconds: float) -> None:
        """It ends at the first failure."""
        began = time.monotonic()
        try:
            self._start()
            self._torment(seconds)
            wait_for("all trainers to resume", self._all_under_way, 0.1)
            for member in self.members:
                member.stop()
            self.failures += leftovers(self.gauges.shm_files, GRACE_SECONDS)
        except (Failure, TimeoutError) as failure:
            self.failures.append(str(failure))
        except KeyboardInterrupt:
            self.failures.append("interrupted")
        finally:
            send(descendants(), signal.SIGKILL)
            psutil.wait_procs(psutil.Process().children(), GRACE_SECONDS)
        self.failures += [leak for trend in self.gauges.trends() for leak in trend.leaks()]
        self.failures += [f"{member} logged a traceback" for member in self.workers if _has_crashed(member)]
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        self.cores = (usage.ru_utime + usage.ru_stime) / (time.monotonic() - began)

    def _start(self) -> None:
        if any(TRAINERS[name].workload == MIX for name in self._names):
            corpus.write(self._folder / CORPUS)
        needed = sorted({worker for name in self._names for worker in TRAINERS[name].workers})
        for name in needed:
            self.workers.append(Worker(name, self._folder, self._env))
            self.workers[-1].start()
        addresses = {worker.name: worker.address() for worker in self.workers}
        for name in self._names:
            places = ",".join(addresses[worker] for worker in TRAINERS[name].workers)
            address = [places.replace(",tcp://", ",")] if places else []
            self.trainers.append(Trainer(name, self._folder, self._env, self._seed, address))
            self.trainers[-1].start()
        wait_for("all trainers to start", self._all_under_way, 0.1)

    def _all_under_way(self) -> bool:
        for member in self.members:
            member.check()
        return all(trainer.is_under_way() for trainer in self.trainers)

    def _torment(self, seconds: float) -> None:
        began = time.monotonic()
        while self.seconds < seconds:
            kind, steps = self.faults.deal()
            for pause in steps:
                self.faults.dealt[kind] += 1
                print(f"{time.strftime('%X')} {kind}: {self.faults.victim}, {pause:g} s", file=sys.stderr)
                self._watch(min(pause, seconds), but=self.faults.victim)
            self._watch(min(CALM_SECONDS, seconds / 20))
            self.seconds = time.monotonic() - began

    def _watch(self, seconds: float, but: Member | None = None) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.5))
            for member in self.members:
                if member is not but:
                    member.check()
            if time.monotonic() - self._sampled > SAMPLE_SECONDS:
                self._sampled = time.monotonic()
                self.gauges.sample(self._named_processes())
                self._reap_orphans()

    def _named_processes(self) -> Iterator[tuple[str, psutil.Process]]:
        for member in self.members:
            for process in member.family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    yield f"{member}{_role(process, member)}", process

    def _reap_orphans(self) -> None:
        own = {member.process.pid for member in self.members}
        for child in psutil.Process().children():
            if child.pid not in own:
                os.waitpid(child.pid, os.WNOHANG)


def descendants() -> list[psutil.Process]:
    """The live ones."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def leftovers(files: set[str], grace: float) -> list[str]:
    deadline = time.monotonic() + grace
    while (alive := descendants()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [
        *(f"process {process.pid} was left behind" for process in alive),
        *(f"{path} was left behind" for path in sorted(files) if os.path.exists(path)),
    ]


def _role(process: psutil.Process, member: Member) -> str:
    if process.pid == member.process.pid:
        return ""
    if process.name() == EXECUTOR_NAME:
        return " executor"
    return " receiver" if process.name() == "stoker-receiver" else " template"


def _has_crashed(worker: Worker) -> bool:
    return "Traceback (most recent call last)" in worker.log.read_text(errors="replace")
