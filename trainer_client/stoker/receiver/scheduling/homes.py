"""Which worker is the home of what, by rendezvous hashing, so that trainers agree without a word.

A worker that comes or goes changes only the homes that it takes or had.
"""

from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from stoker_protocol.messages.windows import Window


class Homes:
    def __init__(self) -> None:
        self.names: frozenset[str] = frozenset()
        self.awaited = False  # its tasks run on a cluster
        self._encoded: list[tuple[bytes, str]] = []
        self._of_buckets: dict[int, str] = {}

    @property
    def settled(self) -> bool:
        return bool(self.names) or not self.awaited

    def set(self, names: Iterable[str]) -> None:
        if (given := frozenset(names)) != self.names:
            self.names, self._encoded = given, [(name.encode(), name) for name in given]
            self._of_buckets.clear()

    def of(self, number: int) -> str:
        """`number` has up to 64 bits."""
        return max([(xxh3_64_intdigest(encoded, number), name) for encoded, name in self._encoded])[1]

    def of_bucket(self, bucket: int) -> str:
        return self._of_buckets.get(bucket) or self._of_buckets.setdefault(bucket, self.of(bucket))


def block_name(window: Window) -> int:
    """The number by which a window finds its home."""
    block = window.block
    return xxh3_64_intdigest(f"{window.source} {block.start} {block.file.path}".encode())
