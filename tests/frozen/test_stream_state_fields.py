"""Saved samples of the fields that release 0.2 added to the entries of streams, and of lists of states.

The record is never edited. It came from `python tests/frozen/test_stream_state_fields.py`.
"""

import json
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from test_state_format import Counter, next_batches, ragged

import stoker

FOLDER = Path(__file__).with_name("records")
RECORD = FOLDER / "streams_of_release_0.2.json"


def shards(index, count):
    for shard in stoker.shuffled(range(30))[index::count]:
        yield np.array([shard, random.random()])


CASES = {
    "between saves": lambda: stoker.Loader(
        stoker.Streams(Counter, 2, resume="state", save_every=2), 3, workers=0
    ),
    "a later lap": lambda **rank: stoker.Loader(stoker.Streams(ragged, 3), 4, steps=99, workers=0, **rank),
    "shuffled shards": lambda: stoker.Loader(stoker.Streams(shards, 2), 2, seed=3, workers=0),
}


def state_after(loader, batches):
    next_batches(loader, batches)
    return loader.state_dict()


def record(name):
    with CASES[name]() as loader:
        if name == "a later lap":
            states = []
            for rank in range(3):
                with CASES[name](shard=(rank, 3)) as part:
                    states.append(state_after(part, 7))
            loader.load_state_dict(states)
        batches = iter(loader)
        next_batches(batches, 1 if name == "a later lap" else 6)
        return {
            "state": loader.state_dict(),
            "next": next_batches(batches, 24 if name == "a later lap" else 3),
        }


@pytest.mark.parametrize("name", CASES)
def test_a_saved_state_goes_on_as_it_did_and_is_saved_so_today(name):
    sample = json.loads(RECORD.read_text())[name]
    with CASES[name]() as loader:
        loader.load_state_dict(sample["state"])
        assert next_batches(loader, len(sample["next"])) == sample["next"]
    assert record(name) == sample


@pytest.mark.parametrize(
    ("name", "source", "size"),
    [
        ("replayed streams", stoker.Streams(ragged, 3), 4),
        ("restored streams", stoker.Streams(Counter, 2, resume="state", save_every=3), 3),
    ],
)
def test_a_state_of_release_0_1_resumes_on_two_ranks(load, name, source, size):
    state = json.loads((FOLDER / "version_1.json").read_text())[name]["state"]

    def rest(given, **options):
        loader = load(source, size, workers=0, **options)
        loader.load_state_dict(given)
        return [row for batch in islice(loader, 99) for row in batch.tolist()]

    halves = [rest([state], shard=(rank, 2), even=False) for rank in range(2)]
    assert all(halves)
    assert sorted(halves[0] + halves[1]) == sorted(rest(state))


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(record(name))}" for name in CASES) + "\n}")
