"""A trainer: the product's scheduler, router and job placement, joined as a fleet and an intake join them."""

from collections import deque
from types import SimpleNamespace
from typing import TYPE_CHECKING

from benchmarks.simulation.clock import Thread
from benchmarks.simulation.link import Link
from benchmarks.simulation.scenario import Rank
from stoker.receiver.messages import Cursor, Delivery, Settings
from stoker.receiver.remote.job_placement import JobPlacement
from stoker.receiver.remote.router import Router
from stoker.receiver.scheduling.plans import Counted
from stoker.receiver.scheduling.scheduler import Scheduler
from stoker_protocol.messages import wire
from stoker_protocol.messages.orders import Recipe
from stoker_protocol.messages.tasks import Done, Kind, Manifest, Ready, SourceInfo
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.ring.allocator import Allocator

if TYPE_CHECKING:
    from benchmarks.simulation.world import World

MEMORY = 1 << 30
_INFO = SourceInfo(Kind.INDEXED, "source", 10**9)
_TICK_SECONDS = 0.25  # the fleet's
_LOOK_UP_TICKS = 8  # as for dns://


class Trainer:
    """To the job placement it is also the feeds' owner, and the worker set."""

    ever_up = True

    def __init__(self, world: "World", rank: Rank) -> None:
        self.rank = rank
        self.snapshot = SimpleNamespace(
            manifest=Manifest(rank.job.name, {"source": rank.job.name}, {}, {}, {})
        )
        self.endpoints: list[Endpoint] = []
        self.workers: dict[Endpoint, Link] = {}
        self.scheduler: Scheduler | None = None
        self.router = Router()
        clock = self._clock = world.clock
        self.placement = JobPlacement(clock, self, self, rank.rank, Link.open, self._tell, lambda: clock.now)
        self.thread = Thread()
        self.worked = 0.0  # executors' seconds, in results that counted
        self.wasted = 0.0  # in those that did not
        self.waited = 0.0
        self.batches = self.most_pods = 0
        self._world = world
        self._chosen: list[Endpoint] = []
        self._deliveries: deque[Delivery] = deque()
        self._waiting_since: float | None = rank.starts_at
        self._watching = False
        self._ticks = 0
        clock.at(rank.starts_at, self._tick)

    @property
    def waiting(self) -> float:
        """With the wait that is going on."""
        return self.waited + (0.0 if self._waiting_since is None else self._clock.now - self._waiting_since)

    def changed(self, link: Link | None) -> None:
        placement, router = self.placement, self.router
        if link in placement.jobs and placement.jobs[link].welcome is not link.welcome:
            del placement.jobs[link]
            router.remove(link)
        chosen = set(placement.chosen(self.endpoints))
        for each in placement.jobs:
            router.set_quiet(each, each.quiet)
            router.set_draining(each, each.endpoint not in chosen)
        placement.open_where_due()
        self._advance()

    def ready(self, link: Link) -> None:
        self.placement.ready(link, Ready(_INFO))
        self.router.add(link, link.welcome.executors, direct=False)
        if self.scheduler is None:
            rank = self.rank
            recipe = Recipe(0, False, rank.job.batch_size, rank.rank, "raise", rank.world > 1)
            settings = settings_of(recipe, rank.rank, rank.world, rank.prefetch)
            self.scheduler = Scheduler(
                0, settings, Counted(settings, _INFO), Allocator(MEMORY), splittable=True
            )
            self.scheduler.seek(1, Cursor())
        self.changed(None)

    def answered(self, link: Link, done: Done, seconds: float) -> None:
        scheduler, task = self.scheduler, self.router.answered(link, done.task)
        if task is None:
            self.wasted += seconds
        else:
            self.router.finished(task.id, self._clock.now, seconds=done.seconds)
            fits = not done.size or (task.spare and task.spare.size >= done.size)
            if fits or not scheduler.postpone(done):
                if done.size:
                    done.blob = task.spare if fits else scheduler.spill_slot(task.id, done.size)
                scheduler.done(done)
                self.worked += seconds
        self._advance()

    def _advance(self) -> None:
        scheduler, router, now = self.scheduler, self.router, self._clock.now
        if scheduler is None:
            return
        scheduler.resize(*router.capacity())
        tasks, deliveries = scheduler.advance()
        for task in tasks:
            router.submit(task)
        assignments, abandoned = router.route(now)
        assert not abandoned, "only direct pods and held samples lead to that"
        for each in assignments:
            each.handle.submit(each.task, self.thread.spend(now, self._world.costs.receiver))
        self._deliveries += deliveries
        if deliveries and self._waiting_since is not None:
            self.waited, self._waiting_since = self.waiting, None
            self._clock.at(now, self._step)
        if not self._watching and (number := scheduler.held_up_by()) is not None:
            self._watching = True
            self._clock.later(scheduler.forecast.patience, self._widen_if_held_up_by, number)

    def _widen_if_held_up_by(self, number: int) -> None:
        self._watching = False
        if self.scheduler.held_up_by() != number or self.scheduler.forecast.widen():
            self._advance()

    def _step(self) -> None:
        if not self._deliveries:
            self._waiting_since = self._clock.now
            return
        delivery, rank = self._deliveries.popleft(), self.rank
        size = rank.job.batch_size
        expected = (self.batches * rank.world + rank.rank) * size
        assert (delivery.order.start, delivery.count) == (expected, size), "a batch is out of turn, or short"
        self.batches += 1
        self.scheduler.took(1, [slot.offset for slot in delivery.slots()])
        self._clock.later(rank.step_seconds, self._step)
        self._advance()

    def _tick(self) -> None:
        self._clock.later(_TICK_SECONDS, self._tick)
        if not self._ticks % _LOOK_UP_TICKS:
            listed, reach = self._world.listed, self.rank.reach
            self.endpoints = listed[reach] if reach else listed
        self._ticks += 1
        pings = _TICK_SECONDS / wire.PING_SECONDS * len(self.workers)
        self.thread.spend(self._clock.now, pings * self._world.costs.message)
        self.placement.resize(self.scheduler and self.scheduler.workload, self.router.capacity()[0])
        chosen = self.placement.chosen(self.endpoints)
        if chosen == self._chosen and len(self.workers) == len(chosen):
            if not self._ticks % 4:
                self._advance()
            return
        self._chosen, world = chosen, self._world
        for endpoint in sorted(self.workers.keys() - chosen):
            if not self.router.owes(self.workers[endpoint]):
                self.workers.pop(endpoint).close()
        for endpoint in chosen:
            if endpoint not in self.workers:
                self.workers[endpoint] = Link(self._clock, world.costs, self, world.workers[endpoint])
        self.most_pods = max(self.most_pods, len(self.workers))
        self.changed(None)

    def _tell(self, report: object) -> None:
        raise AssertionError(f"the job placement says {report}")


def settings_of(recipe: Recipe, rank: int, world: int, prefetch: int | None) -> Settings:
    return Settings(
        recipe=recipe,
        drop_last=False,
        rank=rank,
        world=world,
        unsharded_ranks=1,
        even=True,
        has_steps=False,
        sampled=False,
        supplied=False,
        length=_INFO.length,
        workers=0,
        prefetch=prefetch,
        memory=MEMORY,
        largest_batch=MEMORY,
        sample_timeout=None,
    )
