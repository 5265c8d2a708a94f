"""A pipeline's unshuffled items, made one after another in this process."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from typing import Any

from stoker_protocol.arguments import show
from stoker_protocol.determinism import blocks
from stoker_protocol.determinism.mixing import Mixture
from stoker_protocol.errors import SampleError, SourceError
from stoker_protocol.files.description import BadFile, Files
from stoker_protocol.messages.orders import Recipe
from stoker_protocol.messages.windows import Window
from stoker_protocol.steps.calls import BadStep, Calls
from stoker_protocol.steps.description import Plan, Source
from stoker_protocol.steps.item_steps import ItemRun
from stoker_protocol.steps.stored import StoredItems
from stoker_protocol.steps.window_steps import IndexedRecords, Records, WindowRun

_RECIPE = Recipe(seed=0, shuffle=False, batch_size=None, rank=0, on_error="raise", sharded=False)


def items(plan: Plan) -> Iterator[Any]:
    """Its indexed sources must have been built."""
    calls = Calls()
    if not plan.schedule:
        yield from _Serial(0, plan.sources[0], calls).lap(0)
        return
    streams = [_Serial(number, source, calls).laps() for number, source in enumerate(plan.sources)]
    mixture = Mixture(plan.schedule)
    for position in itertools.count():
        yield next(streams[mixture.sources(position, position + 1)[0]])


class _Serial:
    def __init__(self, number: int, source: Source, calls: Calls) -> None:
        self._source, self._calls = source, calls
        self._files = source.origin if isinstance(source.origin, Files) else None
        listed = []
        if self._files:
            from stoker_protocol.files.listing import list_files

            try:
                listed = list_files(self._files)
            except BadFile as error:
                raise SourceError(
                    f"the source {show(source.name)} cannot be listed: {error}"
                ) from error.__cause__
        shape = source.shape(None if self._files else len(source.origin))
        self._blocks = blocks.Blocks(number, shape, listed)

    def laps(self) -> Iterator[Any]:
        for lap in itertools.count():
            empty = True
            for item in self.lap(lap):
                empty = False
                yield item
            if empty:
                raise SourceError(f"the source {show(self._source.name)} gives no item in a whole pass")

    def lap(self, lap: int) -> Iterator[Any]:
        try:
            for turn in range(len(self._blocks)):
                for window, records in self._windows(lap, turn):
                    yield from self._items(window, records)
        except BadFile as error:
            raise SampleError(
                f"the source {show(self._source.name)} cannot be read: {error}"
            ) from error.__cause__

    def _windows(self, lap: int, turn: int) -> Iterator[tuple[Window, Records]]:
        source = self._source
        seed = blocks.source_seed(_RECIPE.seed, source.name, 0)
        window = self._blocks.window(_RECIPE, seed, lap, turn, ())
        if not self._files:
            yield window, IndexedRecords(source.origin, window)
            return
        from stoker_protocol.files.blocks import BlockReader
        from stoker_protocol.files.records import records_of

        with contextlib.closing(BlockReader(self._files, window.block, ())) as reader:
            while True:
                cut = reader.write_window(raw := io.BytesIO(), source.records, source.window_bytes)
                if cut.count:
                    yield window, records_of(memoryview(raw.getvalue()), self._files, window.block)
                if cut.following is None:
                    return
                window = self._blocks.window(_RECIPE, seed, lap, turn, cut.following)

    def _items(self, window: Window, records: Records) -> Iterator[Any]:
        source = self._source

        def failed(record: int, error: Exception) -> None:
            where = f"{records.where(record)} in the source {show(source.name)}"
            if isinstance(error, BadStep | BadFile):
                raise SampleError(f"{where}{':' * isinstance(error, BadFile)} {error}") from error.__cause__
            raise SampleError(f"{where} raised {type(error).__name__}: {error}") from error

        made: Any = records
        if source.window_steps:
            try:
                WindowRun(source, window.seed, self._calls, lambda _: None, failed).write(
                    records, out := io.BytesIO()
                )
            except BadStep as error:
                failed(0, error)
            made = StoredItems(memoryview(out.getvalue()))
        steps = source.item_steps
        group = max([(step.batch or 1) * (step.concurrency or 1) for step in steps], default=1)
        for first in range(0, len(made), group):
            numbers = range(first, min(first + group, len(made)))
            seeds = [blocks.item_seed(window, number) for number in numbers]
            run = ItemRun(steps, lambda at, first=first: made[first + at], seeds, [0.0] * (len(steps) + 1))  # type: ignore[misc]
            for _ in run.early_steps(self._calls, lambda *_: None):
                pass
            for number in numbers:
                try:
                    item = run.result(number - first)
                except Exception as error:
                    failed(number if made is records else made.table.origins[number], error)
                yield item
