"""Draws keys from a sampler or a Map in the trainer, and cuts them into this rank's batches."""

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from dataclasses import is_dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from stoker.reading.options import Options
from stoker.reading.skipping import skip
from stoker.receiver.messages import Cursor, Settings, Supply
from stoker.receiver.scheduling import rank_split
from stoker_protocol.adapting import AdaptedSampler
from stoker_protocol.arguments import show
from stoker_protocol.determinism.buckets import packed_buckets
from stoker_protocol.determinism.cache_keys import Nameless, name_of_key
from stoker_protocol.determinism.sample_keys import REPLACEMENTS
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.errors import SampleError, SourceError, StateError, StokerError
from stoker_protocol.inspection.traits import is_iterable, is_one_shot
from stoker_protocol.limits import MAX_BATCH_SIZE
from stoker_protocol.messages.orders import Keys, Order
from stoker_protocol.packing import pack

_DIGESTED = 64  # enough of a lap's first keys to tell another order


class Step(NamedTuple):
    before: Cursor
    supply: Supply
    drawn: list[Any]  # for all ranks
    error: Exception | None = None  # to raise at this step's turn


class KeySupplier:
    """A position counts keys or, with a batch sampler, batches.

    Steps are remembered until they have been taken, so that they can be sent again without asking the
    sampler twice, and so that an iterator loses no key to prefetch.
    """

    def __init__(self, options: Options, settings: Settings) -> None:
        self._settings = settings
        self._batched = options.batch_sampler is not None
        self.size = 1 if self._batched else options.batch_size or 1
        keys: Any = next(k for k in (options.batch_sampler, options.sampler, options.source) if k is not None)
        if not options.sampled:
            keys = keys.keys
            keys = keys.copy() if type(keys) is list or type(keys) is np.ndarray else keys
        self._keys = keys
        self.on_demand = isinstance(keys, AdaptedSampler) and keys.on_demand
        self.one_shot = is_one_shot(keys)
        # Whether the next lap's keys are known for sure while this one is running.
        self._settled = not options.sampled and type(keys) in (list, tuple, range, np.ndarray)
        self._opened = self._drawing = False
        self._repeats = options.steps is not None
        self._cursor: Cursor | None = None  # of the next step to draw; None if that has to wait for a seek
        self._iterator: Iterator[Any] | None = None
        self._drawn_ahead: deque[Any] = deque()
        self._error: Exception | None = None
        self._earliest: list[Any] = []
        self._steps: deque[Step] = deque()  # drawn and not yet taken, and perhaps the one taken last
        self._sent = 0  # of those
        self._taken = 0

    def deal_by(self, settings: Settings) -> None:
        """If they are another rank's, what has been drawn and not taken is dealt again."""
        if (settings.rank, settings.world) != (self._settings.rank, self._settings.world):
            untaken = [key for step in list(self._steps)[self._taken :] for key in step.drawn]
            self._drawn_ahead.extendleft(reversed(untaken))
            self._steps.clear()
            self._cursor, self._sent, self._taken = None, 0, 0
        self._settings = settings

    def length(self) -> int | None:
        try:
            return len(self._keys) if isinstance(self._keys, Sized) else None
        except TypeError:  # torch's BatchSampler, on a sampler without a length
            return None

    @property
    def outstanding(self) -> int:
        return self._sent - self._taken

    def stands_at(self, cursor: Cursor) -> bool:
        """Whether the steps that follow are those from `cursor`, with no need for a seek."""
        return (self._steps[self._taken].before if len(self._steps) > self._taken else self._cursor) == cursor

    def seek(self, cursor: Cursor, *, anew: bool) -> None:
        """With `anew`, a sampler is iterated again even if its keys from `cursor` are at hand."""
        remembered = [step.before for step in self._steps] + [self._cursor]
        if cursor in remembered and (self.one_shot or not anew):
            for _ in range(remembered.index(cursor)):
                self._steps.popleft()
        else:
            untaken = [key for step in list(self._steps)[self._taken :] for key in step.drawn]
            self._drawn_ahead = deque(untaken + list(self._drawn_ahead) if self.one_shot else ())
            self._steps.clear()
            self._cursor, self._iterator, self._drawing = cursor, None, False
        self._sent = self._taken = 0

    def next(self) -> Supply | None:
        if self._sent == len(self._steps):
            if self._cursor is None:
                return None
            cursor = self._cursor
            if self._drawing:
                self._recover()
            self._drawing = True
            step = self._draw(cursor)
            following: Cursor | None = step.supply.after
            if step.supply.after.lap != cursor.lap:
                self._iterator = None
                following = following if step.error is None and (self._settled or self._repeats) else None
            self._steps += [step]
            self._cursor, self._drawing = following, False
        self._sent += 1
        return self._steps[self._sent - 1].supply

    def taken(self, order: Order | None) -> Exception | None:
        """The oldest outstanding step has been delivered. Returns what drawing it raised."""
        if order and not self._settings.in_order:
            self._bring_forward(order)
        if self._taken:
            self._steps.popleft()
            self._sent -= 1
        self._taken = 1
        return self._steps[0].error

    def _bring_forward(self, order: Order) -> None:
        """As the scheduler has: the keys change places, and the cursors keep theirs."""
        supplies = [step.supply for step in itertools.islice(self._steps, self._taken, self._sent)]
        keys = sorted(
            (each.keys for each in supplies), key=lambda each: not each or each.start != order.start
        )
        for supply, own in zip(supplies, keys, strict=True):
            supply.keys = own

    def _recover(self) -> None:
        """Ctrl-C struck in the last draw, which may have dropped keys, or ended a generator."""
        self._drawn_ahead.clear()
        if self._settled:
            self._iterator = None
        else:
            self._iterator = iter(())
            self._error = StokerError(
                "this epoch cannot go on, since its sampler or keys were interrupted as they were drawn: "
                "call iter() for the next epoch, or load_state_dict(state_dict()) first to draw them again"
            )

    def _draw(self, cursor: Cursor) -> Step:
        settings, lap = self._settings, cursor.lap
        wanted = settings.world * self.size
        if self._iterator is None:
            self._open(cursor)
        # Looking one step further tells whether this is the lap's last batch.
        self._look_ahead(2 * wanted if settings.drop_last else wanted + (not self.on_demand))
        ahead, end = self._drawn_ahead, Supply(None, Cursor(lap + 1))
        if self._error is not None and len(ahead) < wanted:
            return Step(cursor, end, [], self._error)
        share = rank_split.share(len(ahead), self.size, settings)
        drawn = [ahead.popleft() for _ in range(min(wanted, len(ahead)))]
        if share is None:
            return Step(cursor, end, drawn)
        last = (
            self._error is None
            and not self.on_demand
            and rank_split.ends_lap(len(ahead), self.size, settings)
        )
        if last:
            ahead.clear()
        own = drawn[share.offset : share.offset + share.rows] or [drawn[share.offset % len(drawn)]]
        try:
            keys = self._order(lap, cursor.position + share.offset, own)
        except Exception as error:
            return Step(cursor, end, drawn, error)
        digest = _digest(cursor.digest, cursor.position, drawn)
        after = end.after if last else Cursor(lap, cursor.position + wanted, digest=digest)
        return Step(
            cursor, Supply(keys, after, share.repeated * len(own[0] if self._batched else own)), drawn
        )

    def _open(self, cursor: Cursor) -> None:
        self._error, self._iterator, self._earliest = None, iter(()), []
        try:
            keys = iter(self._keys if is_iterable(self._keys) else self._keys())
            self._iterator = (
                map(_listed, keys) if self._batched else keys if self._settled else map(_own, keys)
            )
            if self._settings.recipe.on_error == "replace":
                self._look_ahead(REPLACEMENTS)
                flat = itertools.chain(*self._drawn_ahead) if self._batched else self._drawn_ahead
                self._earliest = list(itertools.islice(flat, REPLACEMENTS))
            self._iterator = itertools.chain(list(self._drawn_ahead), self._iterator)
            self._drawn_ahead.clear()
            first = list(itertools.islice(self._iterator, min(cursor.position, _DIGESTED)))
            if cursor.digest and _digest(0, 0, first) != cursor.digest:
                raise StateError(
                    "the sampler or keys do not repeat the order in which the state was saved, so samples "
                    "would be lost. Seed them as before, or use shuffle=True and shard, which resume "
                    "anywhere; to give up the rest of this epoch, call set_epoch(loader.epoch + 1)"
                )
            if self._settled and cursor.position > len(first):
                self._iterator = iter(self._keys[cursor.position :])
            else:
                skip(self._iterator, cursor.position - len(first), self._settings.name)
        except Exception as error:
            self._error = error
        if self.one_shot:
            self._look_ahead(1)
            if self._opened and not self._drawn_ahead and self._error is None:
                self._error = SourceError(
                    "the keys are an iterator, which an earlier epoch has used up: "
                    "pass a list, or an object that can be iterated again"
                )
            self._opened = True

    def _look_ahead(self, count: int) -> None:
        if self._error is None and self._iterator is not None:
            try:
                self._drawn_ahead.extend(
                    itertools.islice(self._iterator, max(0, count - len(self._drawn_ahead)))
                )
            except Exception as error:
                self._error = error

    def _order(self, lap: int, position: int, own: list[Any]) -> Keys:
        keys = own[0] if self._batched else own
        # Each batch of a batch sampler gets positions that no other has, whatever its size.
        start = position * MAX_BATCH_SIZE if self._batched else position
        try:
            return Keys(lap, start, len(keys), pack((keys, self._earliest), for_workers=True))
        except Exception as error:
            key = next((key for key in keys if not _travels(key)), keys[0])
            raise SampleError(f"the key {show(key)} cannot travel to the workers: {error}", key) from error


def _digest(digest: int, position: int, keys: list[Any]) -> int:
    """Of a lap's first keys, given that of those before `position`. 0 stands for not known."""
    if position and not digest:
        return 0
    for key in keys[: max(0, _DIGESTED - position)]:
        digest = digest_with(digest, key)
    return digest


def digest_with(digest: int, key: Any) -> int:
    """Never 0, and small enough for JSON. Saved states hold these, so this is frozen."""
    return derive(_text_of(key), digest) >> 12 | 1


def _text_of(key: Any) -> str:
    """Of a key or a batch of them. Any other kind of key may print an address, and counts for nothing."""
    parts = key if type(key) in (list, tuple) else [key]
    if set(map(type, parts)) == {int}:
        return str(list(parts))[1:-1].replace(" ", "")
    text = ",".join(
        str(part) if isinstance(part, int | str | np.integer | PurePath) else "" for part in parts
    )
    return text.encode(errors="replace").decode()


def _own(key: Any) -> Any:
    """A generator may go on to change the key that it has yielded."""
    if type(key) is int:
        return key
    return copy.copy(key) if type(key) in (dict, list, np.ndarray) or is_dataclass(key) else key


def _listed(batch: Iterable[Any]) -> list[Any]:
    """A copy, since a batch sampler may reuse its list."""
    if isinstance(batch, str | bytes) or not is_iterable(batch):
        raise TypeError(f"batch_sampler must yield lists of keys, not {show(batch)}")
    keys = list(batch)
    if not 0 < len(keys) <= MAX_BATCH_SIZE:
        raise ValueError(f"batch_sampler must yield from 1 to {MAX_BATCH_SIZE} keys a batch, not {len(keys)}")
    return keys


def _travels(key: Any) -> bool:
    try:
        pack(key)
    except Exception:
        return False
    return True


class BucketingKeySupplier(KeySupplier):
    """Tells the receiver, which cannot read a sampler's keys, where a Cached keeps their samples."""

    def _order(self, lap: int, position: int, own: list[Any]) -> Keys:
        order = super()._order(lap, position, own)
        with contextlib.suppress(Nameless):  # the executor reports it, at its turn
            order.buckets = packed_buckets(map(name_of_key, own[0] if self._batched else own))
        return order
