"""Rendezvous hashing: a worker that comes or goes changes at most one choice of each trainer."""

from collections.abc import Iterable

import xxhash

from stoker_protocol.net.addresses import Endpoint


class Ranking:
    """Keeps the head of one salt's order of a pool, and hashes only the endpoints that are new."""

    def __init__(self, salt: str) -> None:
        self._salt = salt
        self._endpoints: list[Endpoint] = []
        self._head: list[tuple[int, Endpoint]] = []

    def best(self, endpoints: list[Endpoint], size: int) -> list[Endpoint]:
        """A list that has been passed must not change afterwards."""
        if endpoints is not self._endpoints:
            self._follow(endpoints)
        if len(self._head) < min(size, len(endpoints)):
            self._head = sorted(self._scored(endpoints))
        del self._head[2 * size :]  # the second half stands in for those that go
        return [endpoint for _, endpoint in self._head[:size]]

    def _follow(self, endpoints: list[Endpoint]) -> None:
        before, self._endpoints = self._endpoints, endpoints
        if self._head:
            last, listed = self._head[-1], set(endpoints)
            kept = [each for each in self._head if each[1] in listed]
            listed.difference_update(before)
            self._head = sorted(kept + [each for each in self._scored(listed) if each < last])

    def _scored(self, endpoints: Iterable[Endpoint]) -> list[tuple[int, Endpoint]]:
        return [
            (xxhash.xxh64_intdigest(f"{self._salt} {endpoint}".encode()), endpoint) for endpoint in endpoints
        ]
