"""A rank: the product's scheduler, planner, homes and router, joined as a fleet and an intake join them."""

from collections import deque
from typing import TYPE_CHECKING

from msgspec.structs import replace

from benchmarks.simulation.clock import Thread
from benchmarks.simulation.mix.meter import Meter
from benchmarks.simulation.mix.scenario import Mix
from benchmarks.simulation.mix.worker import Worker
from benchmarks.simulation.trainer import MEMORY, settings_of
from stoker.receiver.messages import Cursor, Delivery, Settings
from stoker.receiver.pipelines.pipeline_scheduler import PipelineScheduler
from stoker.receiver.remote.router import Router
from stoker.receiver.scheduling.homes import Homes
from stoker_protocol.messages.orders import Recipe
from stoker_protocol.messages.tasks import Done, Kind, SourceInfo
from stoker_protocol.messages.windows import Chore
from stoker_protocol.ring.allocator import Allocator

if TYPE_CHECKING:
    from benchmarks.simulation.mix.world import World


class Rank:
    def __init__(self, world: "World", number: int, cursor: Cursor) -> None:
        self.number = number
        self.cursor = cursor
        self.meter = Meter()
        self.deliveries: deque[Delivery] = deque()
        self._world, self._clock = world, world.clock
        self._thread = Thread()
        self._router = Router()
        self._homes = Homes()
        self._homes.awaited = True
        info = SourceInfo(Kind.PIPELINE, "mix", pipeline=world.shape)
        self._scheduler = PipelineScheduler(
            number, _settings(world.mix, number), Allocator(MEMORY), info, self._homes
        )
        self._scheduler.seek(1, cursor)
        self._advancing = False

    def join(self, workers: list[Worker]) -> None:
        """They are ready."""
        for worker in workers:
            worker.open(self)
            self._router.add(worker, self._world.mix.executors, direct=False, home=worker.home)
        self._changed()

    def lose(self, worker: Worker) -> None:
        self._router.remove(worker)
        self._changed()

    def answered(self, worker: Worker, done: Done) -> None:
        if worker.alive and (task := self._router.answered(worker, done.task)):
            self._router.finished(task.id, self._clock.now, seconds=done.seconds)
            fits = not done.size or (task.spare and task.spare.size >= done.size)
            if fits or not self._scheduler.postpone(done):
                if done.size:
                    done.blob = task.spare if fits else self._scheduler.spill_slot(task.id, done.size)
                self.meter.timed("planner", self._scheduler.done, done)
            self._advance_soon(self._world.costs.message)

    def take(self) -> None:
        delivery, mix = self.deliveries.popleft(), self._world.mix
        expected = self.cursor.position + self.number * mix.batch_size, mix.batch_size
        assert (delivery.order.start, delivery.count) == expected, "a batch is out of turn, or short"
        self.cursor = delivery.after
        self._scheduler.took(1, [slot.offset for slot in delivery.slots()])
        self._advance_soon()

    def _changed(self) -> None:
        homes = [worker.home for worker in self._world.workers if worker.alive]
        if all(map(self._router.serves, homes)):
            self._homes.set(homes)
        self._scheduler.resize(*self._router.capacity())
        self._advance_soon()

    def _advance_soon(self, seconds: float = 0.0) -> None:
        free_at = self._thread.spend(self._clock.now, seconds)
        if not self._advancing:
            self._advancing = True
            self._clock.at(free_at, self._advance)

    def _advance(self) -> None:
        self._advancing = False
        now, costs = self._clock.now, self._world.costs
        tasks, deliveries = self.meter.timed("planner", self._scheduler.advance)
        for task in tasks:
            self._router.submit(task)
        assignments, abandoned = self.meter.timed("router", self._router.route, now)
        assert not abandoned, "only direct pods and held samples lead to that"
        for worker, task, *_ in assignments:
            chore = isinstance(task.order, Chore)
            self.meter["chores" if chore else "batch tasks"] += 1
            sent_at = self._thread.spend(now, costs.message if chore else costs.receiver - costs.message)
            self._clock.at(sent_at + costs.latency, worker.receive, task)
        if deliveries:
            waited = not self.deliveries
            self.deliveries += deliveries
            if waited:
                self._world.has_batch()


def _settings(mix: Mix, rank: int) -> Settings:
    settings = settings_of(Recipe(0, True, mix.batch_size, 0, "raise", True), rank, mix.ranks, mix.prefetch)
    return replace(settings, has_steps=True, length=None, windowed=True)
