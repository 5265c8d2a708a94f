"""Makes the samples of a Cached: the first half from the cache or by its key alone, and `then` afresh."""

from collections.abc import Callable
from typing import Any

from stoker_protocol.arrays import Array
from stoker_protocol.determinism.cache_keys import Nameless, name_of_key
from stoker_protocol.determinism.seeds import derive
from stoker_protocol.messages.tasks import Reuse
from stoker_protocol.packing import Packed, unpack
from stoker_protocol.randomness import sampling
from stoker_worker.executor.cache import Cache, blank
from stoker_worker.executor.copying import Unfit
from stoker_worker.executor.seeding import Seeder


class CachedSamples:
    """For one task. `sample_seed` stands for the sample being made, at its place in this epoch."""

    def __init__(
        self,
        cache: Cache,
        then: Callable[[Any], Any] | None,
        seeder: Seeder,
        sample_seed: Callable[[], int],
        *,
        keep: bool,
    ) -> None:
        self.reuse = Reuse()
        self._cache = cache
        self._then = then
        self._seeder = seeder
        self._sample_seed = sample_seed
        self._keep = keep
        self._place: int | None = None  # the sample's seed at the last call of `then`
        self._retries = 0

    def sample(self, first_half: Callable[[Any], Any], key: Any) -> Any:
        """A miss is unpacked like a hit, so that `then` gets the same types, and a copy of its own."""
        try:
            name = name_of_key(key)
        except Nameless as error:
            raise Unfit(str(error)) from None
        memory = self._cache.get(name)
        if memory is None:
            self.reuse.misses += 1
            memory = self._make(first_half, key, name)
        else:
            self.reuse.hits += 1
        sample = unpack(memory)
        if self._then is None:
            return sample
        self._seeder.seed(self._seed_for_then())
        return self._then(sample)

    def _seed_for_then(self) -> int:
        """A replacement draws anew, or a draw that made `then` fail would fail every one."""
        place = self._sample_seed()
        self._retries = self._retries + 1 if place == self._place else 0
        self._place = place
        return derive("then", place, self._retries) if self._retries else place

    def _make(self, first_half: Callable[[Any], Any], key: Any, name: bytes) -> Array:
        seed = int.from_bytes(name[8:], "little")
        self._seeder.seed(seed)
        with sampling(lambda: seed):
            sample = first_half(key)
        try:
            packed = Packed(sample)
        except Exception as error:
            raise Unfit("cannot be cached, as pickling it") from error
        memory = blank(packed.size)
        packed.write(memory.data)
        # A library that the callback has only now imported was not seeded, and the task may be run again.
        if self._keep and not self._seeder.outdated:
            self._cache.put(name, memory)
        return memory
