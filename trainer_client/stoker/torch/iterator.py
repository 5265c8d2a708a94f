"""One `iter()` of a DataLoader.

It draws from torch's generators when torch's iterators do, and as often, so that the sampler's order is the
same, and so is every later draw of the program.
"""

import contextlib
import copy
import time
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import torch
from torch.autograd import profiler
from torch.profiler import record_function
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from stoker.torch import collation, generators, samplers, user_warnings
from stoker.torch.bookmark import Bookmark
from stoker.torch.epoch_loader import EpochLoader
from stoker.torch.errors import as_torch_raises
from stoker.torch.loader_factory import LoaderFactory
from stoker.torch.state import Place
from stoker.torch.unordered import Unordered
from stoker_protocol.errors import SampleError, SourceError, StateError

_LAP_STRIDE = 1 << 32  # between the epochs of persistent workers
_PROFILE_NAME = "enumerate(DataLoader)#stoker.__next__"  # profilers know a loader's time by its beginning
_NOTHING = contextlib.nullcontext()


def _can_pin() -> bool:
    """torch.accelerator came in torch 2.6. Before that, a DataLoader pins only for CUDA."""
    return bool(getattr(torch, "accelerator", torch.cuda).is_available())


class EpochIterator:
    """It counts for its owner only from the first `next()`, since frameworks make iterators and drop them."""

    def __init__(self, owner: DataLoader[Any], bookmark: Bookmark, loaders: LoaderFactory) -> None:
        self._owner = owner
        self._bookmark = bookmark
        self._loaders = loaders
        self._streams = isinstance(owner.dataset, IterableDataset)
        self._pins = owner.pin_memory and loaders.device is None and _can_pin()
        user_warnings.at_start(owner, can_pin=self._pins or loaders.device is not None)
        self._displaced: weakref.ref[Any] | None = None
        # Of this run through the epoch:
        self.place: Place
        self._current: EpochLoader
        self._held: tuple[Any] | None
        self._stated_length: int | None
        self.open()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._owner)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        """Ctrl-C may strike after a batch has left the Loader. That one is kept for the next call."""
        held, place = None, self.place
        before = place.batches, place.digest, place.ahead, place.by_stream, place.last
        try:
            with record_function(_PROFILE_NAME) if profiler._is_profiler_enabled else _NOTHING:
                if self._begun:
                    self._bookmark.follow(self)
                batch = self._next() if self._begun else self._first()
                if self._current.in_place:
                    batch = collation.as_default_collate_would(batch)
                batch = torch.utils.data._utils.pin_memory.pin_memory(batch) if self._pins else batch
            if self._stated_length is not None and self.place.count > self._stated_length:
                user_warnings.on_length(self._owner, self._stated_length, self.place.count)
            held, self._held = self._held, None
            return batch
        except (SampleError, SourceError) as error:
            error.__traceback__ = None  # a loader that keeps the error would keep this frame, and so itself
            raise as_torch_raises(error) from error.__cause__
        except BaseException as error:
            self._held = None if isinstance(error, Exception) else self._held or held
            if self._held and self.place is place:
                place.batches, place.digest, place.ahead, place.by_stream, place.last = before
            raise

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError(
            "a DataLoader's iterator cannot be pickled: save loader.state_dict() instead"
        )

    def _shutdown_workers(self) -> None:
        """As on torch's iterator."""
        self._current._shutdown_workers()

    def __del__(self) -> None:
        if earlier := self._displaced and self._displaced():
            self._bookmark.give_back(self.place, earlier.place)

    def open(self) -> None:
        owner, mark = self._owner, self._bookmark
        self._begun = False
        self._held = None
        self._stated_length = owner._IterableDataset_len_called if self._streams else None
        self._batches: Iterator[Any] | None = None
        self._replay = mark.resumes_midway
        if self._replay:
            self.place = copy.deepcopy(mark.place)
            self._restore_sampler_epoch()
            self._draw_seeds(starts_workers=not mark.place.age)
        else:
            self.place = Place(mark.next_epoch(), mark.skip)
            self._choose_seeds()
        place, current = self.place, owner._iterator
        assert place.base_seed is not None
        if current is None or current.base_seed != place.base_seed:
            # Streams that were read in order are found again only in order.
            in_order = getattr(owner, "in_order", True) or bool(self._streams and place.batches)
            current = self._loaders.new(owner, place.base_seed, in_order=in_order)
        self._current, current.age, current.epoch = current, place.age, weakref.ref(self)
        owner._iterator = current if owner.persistent_workers else None
        self._loaders.use(current)
        if owner.num_workers:
            self._start()

    def _choose_seeds(self) -> None:
        owner, place, mark = self._owner, self.place, self._bookmark
        # Persistent workers keep their base seed, also those that a state tells of.
        before: EpochLoader | Place | None = owner._iterator
        if mark.restored is not None:
            generators.restore(samplers.own_generators(owner), mark.restored)
            before = mark.place if owner.persistent_workers and mark.place.over else None
        place.base_seed, place.shared_seed = self._draw_seeds(starts_workers=before is None)
        if mark.seed_and_age:
            place.base_seed, place.age = mark.seed_and_age()
        elif before is not None:
            place.base_seed, place.age = before.base_seed, before.age + 1

    def _draw_seeds(self, *, starts_workers: bool) -> tuple[int | None, int | None]:
        """The base seed, and the one that DataPipes share. With workers, torch also resets a new iterator."""
        owner = self._owner
        base_seed, shared_seeds = None, []
        with generators.recording(samplers.own_generators(owner), self.place.opening, replay=self._replay):
            for starting in [True] * starts_workers + [False] * bool(owner.num_workers):
                if isinstance(owner.dataset, IterDataPipe):
                    shared_seeds.append(self._loaders.agreed(self._draw()))
                self._keys = iter(owner._index_sampler)
                base_seed = self._draw() if starting else base_seed
        return base_seed, next(iter(shared_seeds), None)

    def _draw(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self._owner.generator))

    def _restore_sampler_epoch(self) -> None:
        if self._replay and self.place.sampler_epoch is not None:
            samplers.set_epoch(self._owner, self.place.sampler_epoch)

    def _start(self) -> None:
        owner, place, current = self._owner, self.place, self._current
        assert place.base_seed is not None
        lap = (place.base_seed + place.age * _LAP_STRIDE) % 2**63
        lap = lap if place.shared_seed is None else place.shared_seed
        if self._streams:
            current.control.start_at(lap)
        else:
            self._restore_sampler_epoch()
            place.sampler_epoch = samplers.epoch_of(owner)
            with generators.recording(samplers.own_generators(owner), place.first_keys, replay=self._replay):
                digest = current.keys.open(self._keys, place.batches, current.control.options.name)
            if place.digest not in (0, digest):
                self._dismiss_loader()
                raise StateError(
                    "the sampler does not repeat the keys from before the state was saved, so samples would "
                    "be lost. Give it a generator of its own, as an attribute"
                )
            current.control.start_at(lap, place.batches)
        out_of_order = current.any_order or place.ahead or place.by_stream
        batched = current.control.options.batch_sampler is not None
        self._unordered = Unordered(place, batched=batched) if out_of_order else None
        self._batches = iter(current.loader)
        self._sampler_epoch = samplers.epoch_of(owner)

    def _first(self) -> Any:
        owner, place = self._owner, self.place
        if self._batches is None:
            self._start()
        elif not self._replay and samplers.epoch_of(owner) != self._sampler_epoch:
            self._keys = iter(owner._index_sampler)  # Lightning calls set_epoch after iter()
            self._start()
        if self._streams and place.batches and not self._held:
            self._read_up_to(place.batches, place.digest)
        self._begun = True
        self._displaced = self._bookmark.begin(self)
        try:
            return self._next()
        except StopIteration:
            if not (self._replay and place.count):
                raise
        self.open()  # the state was saved on the last batch, which only trying could tell
        return self._first()

    def _read_up_to(self, batches: int, digest: int) -> None:
        self.place.batches = 0
        with contextlib.suppress(StopIteration):
            for _ in range(batches):
                self._next()
                self._held = None
        if digest and (self.place.batches, self.place.digest) != (batches, digest):
            self._dismiss_loader()
            raise StateError(
                "the IterableDataset does not repeat the batches from before the state was saved, so samples "
                "would be lost. Make it depend only on its epoch, its worker and seeded generators"
            )

    def _dismiss_loader(self) -> None:
        self._current.loader.close()
        self._owner._iterator = None

    def _next(self) -> Any:
        """The batch stays in `_held` until its caller has it."""
        place, control = self.place, self._current.control
        while self._held is None:
            self._fetch()
            if self._unordered and not self._unordered.is_new(control.last_order):
                self._held = None
        if self._unordered:
            self._unordered.note(control.last_order)
            self._current.keys.forget_before(place.batches)
        else:
            _, place.batches, _, cursor, _ = control.place
            streams = sum(mark.digest for mark in cursor.marks.values()) % 2**53
            place.digest = streams if self._streams else self._current.keys.digest_at(place.batches)
        return self._held[0]

    def _fetch(self) -> None:
        control, timeout = self._current.control, self._owner.timeout
        if self.place.over:
            raise StopIteration
        assert self._batches is not None
        if timeout and not control.wait_for_next(time.monotonic() + timeout):
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
        try:
            self._held = (self._batches.__next__(),)  # after next(), Python would look for Ctrl-C first
        except StopIteration:
            self.place.over = True
            if not self._owner.persistent_workers:
                self._current.loader.close()
            raise
