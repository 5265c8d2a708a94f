"""A trainer's order of the pool, as pods come and go."""

import random

import xxhash

from stoker.receiver.remote import worker_set
from stoker.receiver.remote.ranking import Ranking
from stoker_protocol.net.addresses import Endpoint


def pods(numbers):
    return [Endpoint(f"pod-{number}", 1) for number in numbers]


def test_it_always_equals_a_sort_of_the_whole_pool():
    chance, ranking, places = random.Random(0), Ranking("salt"), pods(range(100))
    for step in range(1, 300):
        kept = chance.choice([1, 0.95, 0.95, 0.3, 0])
        places = [place for place in places if chance.random() < kept]
        places += pods(range(100 * step, 100 * step + chance.choice([0, 1, 5, 60])))
        size = chance.choice([4, 4, 4, 16])
        ordered = sorted(places, key=lambda place: xxhash.xxh64_intdigest(f"salt {place}".encode()))
        assert ranking.best(places, size) == ordered[:size]


def test_only_new_pods_are_hashed(monkeypatch):
    places, hashed, digest = pods(range(500)), [], xxhash.xxh64_intdigest
    chosen = worker_set.subset(places, "salt", 16)
    monkeypatch.setattr(xxhash, "xxh64_intdigest", lambda text: hashed.append(text) or digest(text))
    assert worker_set.subset(places, "salt", 16) == worker_set.subset(list(places), "salt", 16) == chosen
    changed = [place for place in places if place != chosen[0]] + pods([500])
    assert set(chosen[1:]) < set(worker_set.subset(changed, "salt", 16))
    assert hashed == [b"salt tcp://pod-500:1"]
