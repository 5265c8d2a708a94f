"""Rendezvous hashing: a pod that comes or goes changes at most one choice of each trainer."""

from collections.abc import Iterable

import xxhash

from stoker_protocol.addresses import Place


class Ranking:
    """Keeps the head of one salt's order of a pool, and hashes only the places that are new."""

    def __init__(self, salt: str) -> None:
        self._salt = salt
        self._places: list[Place] = []
        self._head: list[tuple[int, Place]] = []

    def best(self, places: list[Place], size: int) -> list[Place]:
        """A list that has been passed must not change afterwards."""
        if places is not self._places:
            self._follow(places)
        if len(self._head) < min(size, len(places)):
            self._head = sorted(self._scored(places))
        del self._head[2 * size :]  # the second half stands in for those that go
        return [place for _, place in self._head[:size]]

    def _follow(self, places: list[Place]) -> None:
        before, self._places = self._places, places
        if self._head:
            last, listed = self._head[-1], set(places)
            kept = [each for each in self._head if each[1] in listed]
            listed.difference_update(before)
            self._head = sorted(kept + [each for each in self._scored(listed) if each < last])

    def _scored(self, places: Iterable[Place]) -> list[tuple[int, Place]]:
        return [(xxhash.xxh64_intdigest(f"{self._salt} {place}".encode()), place) for place in places]
