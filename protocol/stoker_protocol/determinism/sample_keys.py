"""From an order's rows to the keys that the user's callback gets."""

from collections.abc import Iterator, Sequence
from typing import Any

from stoker_protocol.determinism.permutation import shuffled
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.messages.orders import Keys, Order, Recipe, Span
from stoker_protocol.messages.tasks import Kind, Part, SourceInfo, Task
from stoker_protocol.messages.windows import Items
from stoker_protocol.packing import unpack

# How many other samples `on_error="replace"` tries.
REPLACEMENTS = 32


def keys_of(order: Order, recipe: Recipe, info: SourceInfo, first: int, stop: int) -> Sequence[Any]:
    if isinstance(order, Keys):
        keys: list[Any] = unpack(order.packed)[0]
        return keys[first:stop]
    start = order.start
    if isinstance(order, Span) and info.kind is Kind.INDEXED and info.length:
        start %= info.length  # a rank that would go empty takes a position past the end
        if recipe.shuffle:
            return shuffled(info.length, recipe.seed, order.lap, start + first, start + stop)
    return range(start + first, start + stop)


def keys_for(task: Task, info: SourceInfo, of: Task | Part) -> Sequence[Any]:
    """The keys of the task's own rows, or of one of its parts."""
    if not of.rows:
        return keys_of(task.order, task.recipe, info, of.first, of.stop)
    keys = keys_of(task.order, task.recipe, info, 0, of.rows[-1] + 1)
    return [keys[row] for row in of.rows]


def replacements(order: Order, recipe: Recipe, info: SourceInfo, row: int) -> Iterator[Any]:
    """The keys to try in place of a row that failed.

    A sampler may hide part of the source, such as a validation split, so only its own keys are used.
    """
    if isinstance(order, Span) and info.length:
        for attempt in range(REPLACEMENTS):
            yield derive("replace", recipe.seed, order.lap, order.start + row, attempt) % info.length
        return
    if isinstance(order, Items):  # the items that follow it in its window
        yield from range(order.start + row + 1, order.start + row + 1 + REPLACEMENTS)
        return
    if isinstance(order, Keys):
        keys, earliest = unpack(order.packed)
    else:
        keys, earliest = range(order.start, order.start + order.rows), range(REPLACEMENTS)
    for step in range(1, min(order.rows, REPLACEMENTS + 1)):
        yield keys[(row + step) % order.rows]
    yield from earliest
