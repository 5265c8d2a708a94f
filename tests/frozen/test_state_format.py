"""States that earlier releases saved go on with the same batches, random draws included.

Each file in records/ is a record of a release, and is never edited. A new format version adds one, by
`python tests/frozen/test_state_format.py > tests/frozen/records/version_N.json`.
"""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker.reading.state import VERSION

FOLDER = Path(__file__).with_name("records")


class Noisy:
    """Draws only what Python and NumPy promise never to change."""

    def __init__(self, length):
        self.length = length
        self.own = random.Random()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        raw = stoker.rng().bit_generator.random_raw() >> 32
        return np.array([index, raw, random.random(), np.random.random_sample(), self.own.random()])


def counted(info):
    return np.array([info.idx_in_epoch, info.epoch_idx, random.random()])


def ragged(index, count):
    for position in range(5 + 9 * index):
        yield np.array([index, position, random.random()])


class Counter:
    def __init__(self, index, count):
        self.state = {"at": (index, 0), 1: b"\xff", "array": np.arange(2)}

    def __iter__(self):
        return self

    def __next__(self):
        index, position = self.state["at"]
        if position == 20:
            raise StopIteration
        self.state["at"] = index, position + 1
        return np.array([index, position, self.state[1][0], self.state["array"].sum()])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


CASES = {
    "short shuffle": lambda: stoker.Loader(Noisy(30), 4, shuffle=True, seed=5, workers=2),
    "long shuffle": lambda: stoker.Loader(Noisy(10**7), 18, shuffle=True, shard=(1, 3), workers=2),
    "steps": lambda: stoker.Loader(Noisy(10), 3, shuffle=True, steps=50, workers=2),
    "sampler": lambda: stoker.Loader(Noisy(99), 2, sampler=range(90, 0, -7), key="noise", workers=2),
    "callback": lambda: stoker.Loader(stoker.Callback(counted, length=40), 3, workers=2),
    "replayed streams": lambda: stoker.Loader(stoker.Streams(ragged, 3), 4, workers=2),
    "restored streams": lambda: stoker.Loader(stoker.Streams(Counter, 2, resume="state"), 3, workers=2),
}


def next_batches(batches, count=2):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


def record(name):
    with CASES[name]() as loader:
        loader.set_epoch(2)
        batches = iter(loader)
        next_batches(batches, 4)
        state = loader.state_dict()
        for stream in state["streams"]:
            stream.pop("following", None)  # there only if it has arrived; test_stream_states.py has a sample
        return {"state": state, "next": next_batches(batches)}


def samples():
    for path in sorted(FOLDER.glob("version_*.json")):
        for name, sample in json.loads(path.read_text()).items():
            yield pytest.param(name, sample, id=f"{path.stem}: {name}")


@pytest.mark.parametrize(("name", "sample"), list(samples()) if __name__ != "__main__" else [])
def test_a_saved_state_goes_on_as_it_did(name, sample):
    with CASES[name]() as loader:
        loader.load_state_dict(sample["state"])
        assert loader.epoch == 2
        assert next_batches(loader) == sample["next"]


def test_the_current_version_has_its_sample():
    assert json.loads((FOLDER / f"version_{VERSION}.json").read_text()) == {
        name: record(name) for name in CASES
    }


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(record(name))}" for name in CASES) + "\n}")
