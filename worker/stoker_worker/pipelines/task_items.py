"""The samples of one task of a pipeline: loads its items, and runs their maps."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from stoker_protocol.messages.windows import Tallies
from stoker_protocol.randomness import Draws, draws
from stoker_protocol.steps import item_steps
from stoker_protocol.steps.calls import Calls
from stoker_protocol.steps.description import Plan
from stoker_protocol.steps.item_steps import ItemRun
from stoker_protocol.steps.stored import StoredItems


class Wanted(NamedTuple):
    """One row's item."""

    source: int
    key: Any  # the row's own
    seed: int
    load: Callable[[Any], Any]  # from that key, or from a replacement's


class TaskItems:
    """A place is the number of a row within the task. `before(place, seed)` is called ahead of the user's
    code."""

    def __init__(
        self, plan: Plan, wanted: list[Wanted], calls: Calls, before: Callable[[int, int], None]
    ) -> None:
        self._plan, self._wanted, self._calls = plan, wanted, calls
        self._given = -1  # the last place whose own item has been asked for
        self._seconds: dict[int, list[float]] = {}
        self._runs: dict[int, tuple[ItemRun, int]] = {}  # by place, with the item's number in that run
        self._early: list[tuple[ItemRun, list[int], Iterator[None]]] = []
        by_source = defaultdict(list)
        for place, each in enumerate(wanted):
            by_source[each.source].append(place)
        for source, places in by_source.items():
            self._add_run(source, places, before)

    def late_seeds(self) -> list[int]:
        """For the global generators, before each place's `sample`."""
        return [run.late_seed(item) for run, item in map(self._runs.__getitem__, range(len(self._wanted)))]

    def advance(self) -> list[tuple[int, "Future[Any]"]]:
        """Runs the early steps as far as it can, and returns the calls that are still out, with their
        places."""
        awaited = []
        for each in list(self._early):
            run, places, steps = each
            while not (pending := [(places[item], call) for item, call in run.awaited if not call.done()]):
                if next(steps, self) is self:
                    self._early.remove(each)
                    break
            awaited += pending
        return awaited

    def sample(self, place: int, key: Any) -> Any:
        """A second call for a place is for a replacement."""
        if place != self._given:
            self._given = place
            run, item = self._runs[place]
            return run.result(item)
        wanted = self._wanted[place]
        token = draws.set(Draws(wanted.seed, 0))
        try:
            return item_steps.run_alone(
                self._plan.sources[wanted.source].item_steps, wanted.load(key), self._calls
            )
        finally:
            draws.reset(token)

    def tallies(self) -> Tallies:
        tallies: Tallies = {}
        for number, items in Counter([each.source for each in self._wanted]).items():
            source, seconds = self._plan.sources[number], self._seconds[number]
            first, *labels = source.labels()
            own = labels[len(labels) - len(seconds) + 1 :]
            tallies[source.name] = {
                "items": items,
                first: seconds[0],
                **dict(zip(own, seconds[1:], strict=True)),
            }
        return tallies

    def cancel(self) -> None:
        for run, _, _ in self._early:
            run.cancel()

    def _add_run(self, source: int, places: list[int], before: Callable[[int, int], None]) -> None:
        steps, wanted = self._plan.sources[source].item_steps, [self._wanted[place] for place in places]
        seconds = self._seconds[source] = [0.0] * (1 + len(steps))
        run = ItemRun(
            steps, lambda item: wanted[item].load(wanted[item].key), [each.seed for each in wanted], seconds
        )
        self._runs.update({place: (run, item) for item, place in enumerate(places)})
        self._early.append(
            (run, places, run.early_steps(self._calls, lambda item, seed: before(places[item], seed)))
        )


class ReadyItems:
    """As TaskItems, for items that their windows have finished: none of the user's code runs, and none
    fails."""

    def __init__(self, plan: Plan, picks: list[tuple[int, StoredItems, int]]) -> None:
        """Each pick has a source, a window's items and the number of one."""
        self._plan, self._picks = plan, picks

    def late_seeds(self) -> list[int]:
        return [0] * len(self._picks)

    def advance(self) -> list[tuple[int, "Future[Any]"]]:
        return []

    def sample(self, place: int, key: Any) -> Any:
        _, items, number = self._picks[place]
        return items[number]

    def tallies(self) -> Tallies:
        counts = Counter([source for source, _, _ in self._picks])
        return {self._plan.sources[source].name: {"items": items} for source, items in counts.items()}

    def cancel(self) -> None:
        pass
