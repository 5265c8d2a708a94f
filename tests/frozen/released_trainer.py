"""Run by test_released_trainer.py on a released Stoker: `released_trainer.py ADDRESS PART`.

Each loader must give on today's workers what that release gives by itself, with no worker.
"""

import functools
import itertools
import logging
import random
import sys
import time
from dataclasses import dataclass

import numpy as np

import stoker


@dataclass
class Sample:
    image: np.ndarray
    text: str


class Noisy:
    def __init__(self, length, size=3):
        self.length, self.size, self.own = length, size, random.Random()

    @functools.cached_property
    def scale(self):
        return 2.0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        draws = self.own.random() + np.random.random_sample() + stoker.rng().random()
        return Sample(np.full(self.size, draws * self.scale), f"sample {index}")


def ragged(index, count):
    return (np.arange(random.randrange(1, 5)) + position for position in range(7 + 4 * index))


class Restorable:
    def __init__(self, index, count):
        self.left = 14 + index

    def __iter__(self):
        while self.left:
            self.left -= 1
            yield self.left + random.random()

    def state_dict(self):
        return {"left": self.left, "ballast": "x" * 10_000}

    def load_state_dict(self, state):
        self.left = state["left"]


def failing(key):
    return 1 // (key - 5)


def slow_set_up():
    time.sleep(0.7)
    return range(8)


def plainly(value):
    if isinstance(value, Sample):
        return plainly([value.image, value.text])
    if isinstance(value, list | tuple):
        return type(value).__name__, list(map(plainly, value))
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def loaders(cluster):
    cases = [
        (Noisy(40), 8, {"shuffle": True}),
        (Noisy(8, size=1 << 17), 4, {"key": "large"}),
        (Noisy(12), 4, {"collate": lambda samples: [each.image.sum() for each in samples]}),
        (Noisy(12), 4, {"sampler": [5, 3, 3, 1, 0], "share": True}),
        (stoker.Cached(Noisy(12), lambda sample: sample.image + random.random()), 4, {"shuffle": True}),
        (stoker.Streams(ragged, 3), 4, {"collate": "pad"}),
        (stoker.Streams(Restorable, 2, resume="state"), 4, {}),
        (stoker.Map(range(9), failing), 3, {"on_error": "skip"}),
        (stoker.Callback(lambda info: info.idx_in_epoch, length=10), 4, {}),
        (stoker.Factory(range, (20_000,)), 512, {}),  # samples so tiny that 0.1 asks not to track each
    ]
    for source, size, options in cases:
        runs = []
        for place in {"workers": 0}, {"cluster": cluster}:
            with stoker.Loader(source, size, seed=3, **place, **options) as loader:
                batches = list(itertools.islice(loader, 2))
                loader.load_state_dict(loader.state_dict())
                runs.append(plainly([*batches, *loader, *loader]))
        assert runs[0] == runs[1], source

    with stoker.Loader(stoker.Map(range(9), failing), 3, cluster=cluster) as loader:
        try:
            list(loader)
        except stoker.SampleError as error:
            assert error.index == 5 and isinstance(error.__cause__, ZeroDivisionError)
        else:
            raise AssertionError("the error is lost")

    logging.basicConfig(level=logging.DEBUG)
    cluster.warm(stoker.Factory(slow_set_up))
    assert all("slow_set_up" in [job.name for job in worker.jobs] for worker in cluster.workers())
    assert cluster.evict(stoker.Factory(slow_set_up)) == len(cluster.workers())


def tools(cluster):
    import torch

    from stoker.torch import DataLoader

    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(torch.utils.data.get_worker_info().id, 9, 2))

    for dataset, options in (range(9), {}), (range(9), {"collate_fn": torch.tensor}), (Counting(), {}):
        theirs = torch.utils.data.DataLoader(dataset, 2, num_workers=2, **options)
        with DataLoader(dataset, 2, num_workers=2, cluster=cluster, **options) as ours:
            assert [batch.tolist() for batch in ours] == [batch.tolist() for batch in theirs]
    report = stoker.profile(Noisy(64), cluster=cluster)
    assert report.error is None and report.samples.count >= 64, report


if __name__ == "__main__":
    print(stoker.__version__)
    with stoker.connect(sys.argv[1]) as connected:
        globals()[sys.argv[2]](connected)
