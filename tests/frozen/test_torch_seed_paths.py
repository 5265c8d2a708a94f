"""As test_seed_paths.py. Under the torch adapter, a path leads through the adapter's own attributes."""

import numpy as np
import pytest
import torch
from test_seed_paths import Holder, Nested

from stoker.torch import DataLoader


class Iterated(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from torch.randint(1 << 20, (2,)).tolist()


class DrawsLater(Holder):
    """A worker_init_fn whose generator the samples draw from."""

    def __call__(self, _):
        torch.utils.data.get_worker_info().dataset.parts[1] = (self.own.random,)


JOBS = {
    "a dataset": lambda: (Nested(), {}),
    "a collate": lambda: (range(2), {"collate_fn": Holder()}),
    "without batches": lambda: (range(2), {"batch_size": None, "collate_fn": Holder()}),
    "a worker_init_fn": lambda: (Nested(), {"worker_init_fn": DrawsLater()}),
    "an IterableDataset": lambda: (Iterated(), {}),
}
DRAWS = {
    "a dataset": [1263172.0, 2142266.0, 1971778.0, 1065347.0],
    "a collate": [52206.0, 15542.0],
    "without batches": [310975.0, 919566.0, 938901.0, 58878.0],
    "a worker_init_fn": [504178.881, 1281436.427, 1577823.006, 172995.529],
    "an IterableDataset": [908069.0, 153403.0, 393919.0, 883721.0],
}


def draws(name):
    dataset, options = JOBS[name]()
    generator = torch.Generator().manual_seed(7)
    with DataLoader(dataset, **{"batch_size": 2} | options, num_workers=1, generator=generator) as loader:
        return [round(float(draw), 3) for _ in range(2) for batch in loader for draw in np.ravel(batch)]


@pytest.mark.parametrize("name", JOBS)
def test_the_draws_are_as_released(name):
    assert draws(name) == DRAWS[name]
