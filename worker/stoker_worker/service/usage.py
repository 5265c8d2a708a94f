"""What each loader has had from this worker, and how long its trainer has waited. No I/O, and no clock.

An account lasts as long as its feed, and knows the last few seconds. It adds to the totals of its loader's
name and run, which outlast it. The profiler's accounts add to none.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker_protocol.messages import wire
from stoker_protocol.messages.tasks import Done, Form, Reuse, Task
from stoker_protocol.printable import label
from stoker_worker.service.histogram import Histogram

MAX_NAMES = 32
MAX_RUNS = 64  # each loader's name in a run counts
OTHERS = "(other)"
# How long a name stays after its last loader has gone, and how long at least if another needs its place.
KEEP_SECONDS = 900.0
SCRAPE_SECONDS = 120.0
RECENT_SECONDS = 5.0
# A trainer that waits while more executors than this stand idle would gain nothing from more of them.
_FULL = 0.75
# A trainer that does nothing but wait would ask for any number.
MAX_HUNGER = 4.0
_SAMPLE_SECONDS = (1e-5, 3e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)


class Owner(NamedTuple):
    """The labels of one Totals. A trainer of release 0.1 has no run, and nor has a feed that warms a job."""

    loader: str
    run: str = ""

    @property
    def has_own_run(self) -> bool:
        return self.run not in ("", OTHERS)


def is_profilers(job_name: str) -> bool:
    """Every release's profiler names its two jobs so. A user's job has the name of a class or a function."""
    return job_name == "profiler's logbook" or job_name.startswith("profile of ")


@dataclass(eq=False)
class Totals:
    samples: int = 0
    bytes: int = 0
    busy_seconds: float = 0.0
    demand_seconds: float = 0.0
    sample_seconds: Histogram = field(default_factory=lambda: Histogram(_SAMPLE_SECONDS))
    reuse: Reuse = field(default_factory=Reuse)
    # This worker's share of what trainers have reported:
    trainer_seconds: float = 0.0
    waited: dict[str, float] = field(default_factory=lambda: dict.fromkeys(wire.CAUSES, 0.0))
    accounts: int = 0
    used: float = 0.0  # when it last had an account


class Account:
    def __init__(self, trainer: str, loader: wire.Loader, totals: Totals, errors: Counter[str]) -> None:
        self.totals = totals
        self.hunger = 1.0  # the executors that the trainer would keep busy, for each that it has
        self._trainer = trainer
        self._loader = loader
        self._errors = errors
        self._samples = self._bytes = 0
        self._busy = self._ticked = 0.0
        self._history: deque[tuple[float, int, int, float]] = deque()
        self._reuse: Reuse | None = None
        self._pulses: deque[wire.Pulse] = deque(maxlen=round(RECENT_SECONDS / wire.PULSE_SECONDS))
        self._advances: dict[int, float] = {}  # the seconds of running tasks that have been counted already

    def done(self, task: Task, done: Done) -> None:
        """Samples count once they are in a batch's final form: loose ones when they have been collated."""
        self._spend(max(0.0, done.spent - self._advances.pop(task.id, 0.0)))
        if done.reuse:
            self._reuse = Reuse.sum([self._reuse, done.reuse])
            self.totals.reuse = Reuse.sum([self.totals.reuse, done.reuse])
        if done.forgiven:
            self._errors["forgiven"] += len(done.forgiven)
        if done.fault:
            self._errors["sample"] += 1
            return
        samples, size, row_bytes = done.count, done.size, task.layout.row_bytes if task.layout else 0
        if samples and task.parts is None and done.spent == done.seconds:
            self.totals.sample_seconds.add(done.seconds, samples)
        if done.form is Form.ROWS:
            size += samples * row_bytes
        elif done.form is not Form.BATCH:
            return
        elif task.parts:
            counted = sum([part.stop - part.first for part in task.parts if part.form is Form.ROWS])
            samples, size = max(0, samples - counted), max(0, size - counted * row_bytes)
        self._samples += samples
        self._bytes += size
        self.totals.samples += samples
        self.totals.bytes += size

    def pulse(self, pulse: wire.Pulse) -> None:
        self._pulses.append(pulse)
        self.totals.trainer_seconds += pulse.seconds / pulse.workers
        for cause in wire.CAUSES:
            self.totals.waited[cause] += pulse.waited.get(cause, 0.0) / pulse.workers

    def tick(self, now: float, running: Iterable[int]) -> None:
        """A long task counts as it goes, and so does one that never ends."""
        seconds, self._ticked, before = now - self._ticked, now, self._advances
        self._advances = {task: before[task] + seconds if task in before else 0.0 for task in running}
        self._spend(seconds * len(before.keys() & self._advances.keys()))
        self._history.append((now, self._samples, self._bytes, self._busy))
        while now - self._history[0][0] > RECENT_SECONDS:
            self._history.popleft()

    def rates(self) -> tuple[float, float, float]:
        """Samples and bytes a second, and busy executors."""
        if len(self._history) < 2:
            return 0.0, 0.0, 0.0
        seconds, samples, size, busy = (
            last - first for first, last in zip(self._history[0], self._history[-1], strict=True)
        )
        return samples / seconds, size / seconds, busy / seconds

    def waiting(self, cause: str) -> float:
        """As a share of the trainer's time."""
        seconds = sum([pulse.seconds for pulse in self._pulses])
        waited = sum([pulse.waited.get(cause, 0.0) for pulse in self._pulses])
        return min(1.0, waited / seconds) if seconds else 0.0

    def status(self) -> wire.LoaderStatus | None:
        """None for a feed that only warms a job."""
        if self._loader.id is None and not self._busy:
            return None
        waiting = {cause: self.waiting(cause) for cause in wire.CAUSES} if self._pulses else None
        return wire.LoaderStatus(self._trainer, self._loader, *self.rates(), waiting, self._reuse)

    def _spend(self, seconds: float) -> None:
        self._busy += seconds
        self.totals.busy_seconds += seconds
        self.totals.demand_seconds += seconds * self.hunger


class Usage:
    def __init__(self) -> None:
        self.totals = {Owner(OTHERS): Totals()}
        self.errors: Counter[str] = Counter()
        self._accounts: dict[int, Account] = {}
        self._now = 0.0

    def open(self, feed: int, trainer: str, loader: wire.Loader, job_name: str = "") -> Account:
        if is_profilers(job_name):
            account = Account(trainer, loader, Totals(), Counter())
        else:
            totals = self._totals_for(Owner(label(loader.name), label(loader.run)))
            account = Account(trainer, loader, totals, self.errors)
        account.totals.accounts += 1
        self._accounts[feed] = account
        return account

    def close(self, feed: int) -> None:
        totals = self._accounts.pop(feed).totals
        totals.accounts, totals.used = totals.accounts - 1, self._now

    def tick(self, now: float, running: Iterable[Task], executors: int) -> None:
        """Call it a few times a second, with the tasks that executors are running."""
        self._now = now
        tasks = defaultdict(list)
        for task in running:
            tasks[max(task.feed, ~task.feed)].append(task.id)  # see shared_tasks.py
        for feed, account in self._accounts.items():
            account.tick(now, tasks[feed])
        full = sum([account.rates()[2] for account in self._accounts.values()]) >= _FULL * executors
        for account in self._accounts.values():
            working = 1 - account.waiting("workers") if full else 1.0
            account.hunger = 1 / max(working, 1 / MAX_HUNGER)
        for owner in self._unused_for(KEEP_SECONDS):
            del self.totals[owner]

    def statuses(self) -> list[wire.LoaderStatus]:
        return [status for account in self._accounts.values() if (status := account.status())]

    def _totals_for(self, owner: Owner) -> Totals:
        """A run for which there is no room keeps its loader's name, so that sums by loader stay whole."""
        if owner not in self.totals:
            if not self._make_room_for_name(owner.loader):
                owner = Owner(OTHERS)
            elif owner.has_own_run and not self._make_room_for_run():
                owner = Owner(owner.loader, OTHERS)
        return self.totals.setdefault(owner, Totals())

    def _make_room_for_name(self, name: str) -> bool:
        names = {owner.loader for owner in self.totals}
        if name in names or len(names) <= MAX_NAMES:
            return True
        unused = self._unused_for(SCRAPE_SECONDS)
        needed = {owner.loader for owner in self.totals.keys() - unused}
        oldest = next((owner.loader for owner in unused if owner.loader not in needed), None)
        for owner in unused:
            if owner.loader == oldest:
                del self.totals[owner]
        return oldest is not None

    def _make_room_for_run(self) -> bool:
        if sum([owner.has_own_run for owner in self.totals]) < MAX_RUNS:
            return True
        oldest = next((owner for owner in self._unused_for(SCRAPE_SECONDS) if owner.has_own_run), None)
        if oldest:
            del self.totals[oldest]
        return oldest is not None

    def _unused_for(self, seconds: float) -> list[Owner]:
        """The longest unused come first."""
        unused = [
            owner
            for owner, totals in self.totals.items()
            if not totals.accounts and self._now - totals.used > seconds and owner != Owner(OTHERS)
        ]
        return sorted(unused, key=lambda owner: self.totals[owner].used)
