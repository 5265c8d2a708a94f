"""One `iter()` of a DataLoader.

It draws from torch's generators when torch's iterators do, and as often, so that the sampler's order is the
same, and so is every later draw of the program.
"""

import contextlib
import copy
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.utils.data import IterableDataset, IterDataPipe

from stoker.torch import collation, generators
from stoker.torch.crew import Crew
from stoker.torch.errors import as_torch_raises
from stoker.torch.state import Place
from stoker_protocol.errors import SampleError, SourceError, StateError

if TYPE_CHECKING:
    from stoker.torch.dataloader import DataLoader

_LAP_STRIDE = 1 << 32  # between the epochs of persistent workers


class Epoch:
    """It counts for its owner only from the first `next()`, since frameworks make iterators and drop them."""

    def __init__(self, owner: "DataLoader") -> None:
        self._owner = owner
        self._streams = isinstance(owner.dataset, IterableDataset)
        self._pins = owner.pin_memory and owner._device is None and torch.accelerator.is_available()
        self._displaced: weakref.ref[Epoch] | None = None
        self.open()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._owner)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        try:
            if self._begun and self._owner._restored is None and not self._place.over:
                self._owner._place, self._owner._advanced = self._place, weakref.ref(self)
            batch = self._next() if self._begun else self._first()
        except (SampleError, SourceError) as error:
            error.__traceback__ = None  # a loader that keeps the error would keep this frame, and so itself
            raise as_torch_raises(error) from error.__cause__
        if self._crew.in_place:
            batch = collation.as_default_collate_would(batch)
        return torch.utils.data._utils.pin_memory.pin_memory(batch) if self._pins else batch

    def __del__(self) -> None:
        """After a peek, as by `next(iter(loader))` in a callback, the state is the running loop's again."""
        earlier = self._displaced and self._displaced()
        if (
            earlier
            and self._owner._place is self._place
            and self._place.batches == 1
            and not earlier._place.over
        ):
            self._owner._place = earlier._place

    def open(self) -> None:
        owner, last = self._owner, self._owner._place
        self._begun = False
        self._batches: Iterator[Any] | None = None
        self._replay = owner._restored is not None and last.base_seed is not None and not last.over
        if self._replay:
            self._place = copy.deepcopy(last)
            self._restore_sampler_epoch()
            self._draw_seeds(starts_workers=not last.age)
        else:
            self._place = Place(owner._next_epoch(), owner._skip)
            self._choose_seeds()
        place, crew = self._place, owner._iterator
        assert place.base_seed is not None
        self._crew = crew if crew and crew.base_seed == place.base_seed else Crew(owner, place.base_seed)
        self._crew.age, self._crew.epoch = place.age, weakref.ref(self)
        owner._iterator = self._crew if owner.persistent_workers else None
        owner._loaders.add(self._crew.loader)
        reader, earlier = self._crew.loader._reader, owner._latest
        if earlier and earlier is not reader:
            reader.tally.go_on_from(earlier.tally)
        owner._latest = reader
        if owner.num_workers:
            self._start()

    def _choose_seeds(self) -> None:
        owner, place = self._owner, self._place
        # Persistent workers keep their base seed, also those that a state tells of.
        before: Crew | Place | None = owner._iterator
        if owner._restored is not None:
            generators.restore(owner._generators(), owner._restored)
            before = owner._place if owner.persistent_workers and owner._place.over else None
        place.base_seed, place.shared_seed = self._draw_seeds(starts_workers=before is None)
        if owner._seed_and_age:
            place.base_seed, place.age = owner._seed_and_age()
        elif before is not None:
            place.base_seed, place.age = before.base_seed, before.age + 1

    def _draw_seeds(self, *, starts_workers: bool) -> tuple[int | None, int | None]:
        """The base seed, and the one that DataPipes share. With workers, torch also resets a new iterator."""
        owner = self._owner
        base_seed, shared_seeds = None, []
        with generators.recording(owner._generators(), self._place.opening, replay=self._replay):
            for starting in [True] * starts_workers + [False] * bool(owner.num_workers):
                if isinstance(owner.dataset, IterDataPipe):
                    shared_seeds.append(owner._agreed(self._draw()))
                self._keys = iter(owner._index_sampler)
                base_seed = self._draw() if starting else base_seed
        return base_seed, next(iter(shared_seeds), None)

    def _draw(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self._owner.generator))

    def _restore_sampler_epoch(self) -> None:
        if self._replay and self._place.sampler_epoch is not None:
            self._owner._set_sampler_epoch(self._place.sampler_epoch)

    def _start(self) -> None:
        owner, place, crew = self._owner, self._place, self._crew
        assert place.base_seed is not None
        lap = (place.base_seed + place.age * _LAP_STRIDE) % 2**63
        lap = lap if place.shared_seed is None else place.shared_seed
        if self._streams:
            crew.loader._reader.jump(lap)
        else:
            self._restore_sampler_epoch()
            place.sampler_epoch = owner._sampler_epoch()
            with generators.recording(owner._generators(), place.first_keys, replay=self._replay):
                digest = crew.keys.open(self._keys, place.batches)
            if place.digest not in (0, digest):
                crew.loader.close()
                owner._iterator = None
                raise StateError(
                    "the sampler does not repeat the keys from before the state was saved, so samples would "
                    "be lost. Give it a generator of its own, as an attribute"
                )
            crew.loader._reader.jump(lap, place.batches)
        self._batches = iter(crew.loader)
        self._sampler_epoch = owner._sampler_epoch()

    def _first(self) -> Any:
        owner, place = self._owner, self._place
        if self._batches is None:
            self._start()
        elif not self._replay and owner._sampler_epoch() != self._sampler_epoch:
            self._keys = iter(owner._index_sampler)  # Lightning calls set_epoch after iter()
            self._start()
        if self._streams and place.batches:
            self._read_up_to(place.batches, place.digest)
        self._begun = True
        self._displaced, owner._advanced = owner._advanced, weakref.ref(self)
        owner._place, owner._restored, owner._skip = place, None, 0
        try:
            return self._next()
        except StopIteration:
            if not (self._replay and place.batches):
                raise
        self.open()  # the state was saved on the last batch, which only trying could tell
        return self._first()

    def _read_up_to(self, batches: int, digest: int) -> None:
        self._place.batches = 0
        with contextlib.suppress(StopIteration):
            for _ in range(batches):
                self._next()
        if digest and (self._place.batches, self._place.digest) != (batches, digest):
            self._crew.loader.close()
            self._owner._iterator = None
            raise StateError(
                "the IterableDataset does not repeat the batches from before the state was saved, so samples "
                "would be lost. Make it depend only on its epoch, its worker and seeded generators"
            )

    def _next(self) -> Any:
        place, reader, timeout = self._place, self._crew.loader._reader, self._owner.timeout
        if place.over:
            raise StopIteration
        assert self._batches is not None
        if timeout and not reader.wait_for_next(time.monotonic() + timeout):
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
        try:
            batch = next(self._batches)
        except StopIteration:
            place.over = True
            if not self._owner.persistent_workers:
                self._crew.loader.close()
            raise
        _, place.batches, _, cursor, _ = reader.progress.place
        streams = sum(mark.digest for mark in cursor.marks.values()) % 2**53
        place.digest = streams if self._streams else self._crew.keys.digest_at(place.batches)
        return batch
