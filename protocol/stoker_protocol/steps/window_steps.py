"""Runs a source's window steps on one window's records, and writes the items."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, Protocol

from stoker_protocol.determinism.permutation import shuffled
from stoker_protocol.messages.windows import Window
from stoker_protocol.randomness import Draws, WindowDraws, draws
from stoker_protocol.steps import stored
from stoker_protocol.steps.bucketing import Bucketer
from stoker_protocol.steps.calls import BadStep, Calls, Failed, detached, results_of
from stoker_protocol.steps.description import BucketStep, FilterStep, FlatMapStep, MapStep, PackStep, Source
from stoker_protocol.steps.row_packing import Packer, Rows

Stream = Iterator[tuple[int, Any]]  # samples, each with the record that it comes from
_clock = time.perf_counter


class Records(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, number: int, /) -> Any: ...
    def where(self, number: int, /) -> str: ...


class IndexedRecords:
    """The samples of an indexed source at a window's positions."""

    def __init__(self, source: Any, window: Window) -> None:
        self._source, self._window = source, window

    def __len__(self) -> int:
        return self._window.block.stop - self._window.block.start

    def __getitem__(self, number: int) -> Any:
        return self._source[self._index(number)]

    def where(self, number: int) -> str:
        return f"sample {self._index(number)}"

    def _index(self, number: int) -> int:
        window, position = self._window, self._window.block.start + number
        if window.shuffle_seed is None:
            return position
        return shuffled(window.block.file.size, window.shuffle_seed, window.lap, position, position + 1)[0]


class WindowRun:
    """`at` is called before any work on a record. `failed` is called with what that raised, and raises unless
    the record's sample is to be left out."""

    def __init__(
        self,
        source: Source,
        seed: int,
        calls: Calls,
        at: Callable[[int], None],
        failed: Callable[[int, Exception], None],
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.seconds = [0.0] * (1 + len(source.window_steps))  # of reading, and of each step
        self._steps = source.window_steps
        self._seed = seed
        self._draws = WindowDraws(seed)
        self._calls = calls
        self._at = at
        self._failed = failed

    def write(self, records: Records, out: BinaryIO) -> stored.Table:
        token = draws.set(self._draws)
        try:
            *earlier, last = self._steps
            stream = self._each(0, records.__getitem__, enumerate(range(len(records))))
            for number, step in enumerate(earlier, 1):
                stream = self._through(number, step, stream)
            if isinstance(last, PackStep):
                rows, parts = self._packed(len(self._steps), last, stream)
                stored.finish(out, rows, parts)
                return rows
            table = stored.PickledItems()
            for record, item in self._through(len(self._steps), last, stream):
                try:
                    table.add(out, record, item)
                except BadStep as error:
                    self._failed(record, error)
            stored.finish(out, table)
            return table
        finally:
            draws.reset(token)

    def _through(self, number: int, step: Any, stream: Stream) -> Stream:
        if isinstance(step, MapStep):
            return (
                self._each(number, step.fn, stream)
                if step.is_plain
                else self._mapped_in_groups(number, step, stream)
            )
        if isinstance(step, FilterStep):
            return self._filtered(number, step, stream)
        if isinstance(step, FlatMapStep):
            return self._flattened(number, step, stream)
        return self._gathered(number, step, stream)

    def _each(
        self, number: int, fn: Callable[..., Any], stream: Stream, *, with_record: bool = False
    ) -> Stream:
        """The results of the calls that do not fail."""
        at, own, seconds = self._at, self._draws, self.seconds
        for call, (record, sample) in enumerate(stream):
            at(record)
            own.place = number, call
            started = _clock()
            try:
                result = fn(record, sample) if with_record else fn(sample)
            except Exception as error:
                self._failed(record, error)
                continue
            finally:
                seconds[number] += _clock() - started
            yield record, result

    def _gathered(self, number: int, step: BucketStep | PackStep, stream: Stream) -> Stream:
        if isinstance(step, BucketStep):
            bucketer = Bucketer(step, self.counts)
            self._pour(number, bucketer.add, stream)
            yield from bucketer.finish()
        else:
            rows, parts = self._packed(number, step, stream)
            memory = memoryview(b"".join(parts))
            yield from ((record, rows.item(memory, row)) for row, record in enumerate(rows.origins))

    def _filtered(self, number: int, step: FilterStep, stream: Stream) -> Stream:
        def judged(sample: Any) -> tuple[bool, Any]:
            return bool(step.fn(sample)), sample

        for record, (passes, sample) in self._each(number, judged, stream):
            if passes:
                yield record, sample
            else:
                self.counts["filtered"] += 1

    def _flattened(self, number: int, step: FlatMapStep, stream: Stream) -> Stream:
        def all_of(sample: Any) -> list[Any]:
            """Whole, so that a record that fails gives nothing."""
            results = step.fn(sample)
            if not isinstance(results, Iterable) or isinstance(results, str | bytes | Mapping):
                raise BadStep(
                    f"made flat_map return a {type(results).__name__}, and not a list or a generator"
                )
            if type(results) is list:
                return results
            made = list(map(detached, itertools.islice(results, stored.MAX_ITEMS_A_RECORD + 1)))
            if len(made) > stored.MAX_ITEMS_A_RECORD:
                raise BadStep(
                    f"made flat_map give over {stored.MAX_ITEMS_A_RECORD:,} samples. Does it ever end?"
                )
            return made

        for record, results in self._each(number, all_of, stream):
            self.counts["filtered"] += not results
            yield from zip(itertools.repeat(record), results)

    def _mapped_in_groups(self, number: int, step: MapStep, stream: Stream) -> Stream:
        """A group is what one call gets: a list under `batch`, and else one sample."""

        def finish(group: list[Any], future: Any, own: Draws) -> list[Any]:
            try:
                return results_of(step, group, future.result() if future else step.fn(group))
            except Exception as error:
                return self._calls.one_by_one(step, group, own, error)

        held = ((record, detached(sample)) for record, sample in stream)
        groups = enumerate(iter(lambda: list(itertools.islice(held, step.batch or 1)), []))
        begun: deque[tuple[int, list[int], list[Any], Any]] = deque()
        try:
            while True:
                for call, pairs in itertools.islice(groups, 2 * (step.concurrency or 0) + 1 - len(begun)):
                    records, group = map(list, zip(*pairs, strict=True))
                    own = Draws(self._seed, number, call)
                    future = step.concurrency and self._calls.submit(
                        step, group if step.batch else group[0], own
                    )
                    begun.append((call, records, group, future))
                if not begun:
                    return
                call, records, group, future = begun.popleft()
                self._at(records[0])
                self._draws.place, started = (number, call), _clock()
                results = finish(group, future, Draws(self._seed, number, call))
                self.seconds[number] += _clock() - started
                for record, result in zip(records, results, strict=True):
                    if type(result) is Failed:
                        self._failed(record, result.error)
                    else:
                        yield record, result
        finally:
            for *_, future in begun:
                if future:
                    future.cancel()

    def _pour(self, number: int, add: Callable[[int, Any], None], stream: Stream) -> None:
        deque(self._each(number, add, stream, with_record=True), 0)

    def _packed(self, number: int, step: PackStep, stream: Stream) -> tuple[Rows, list[Any]]:
        packer = Packer(step, self.counts)
        self._pour(number, packer.add, stream)
        started = _clock()
        packed = packer.finish()
        self.seconds[number] += _clock() - started
        return packed
