"""torch's DataLoader: forked workers, one call for each batch, and a NumPy collate.

A large batch is collated straight into shared tensors, as the default collate does, but with no tensor for
each sample. A small one is pickled as NumPy arrays, which spares a file descriptor for each. There is one
epoch, so `persistent_workers` would change nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.race.workloads import Batches, Workload

TITLE, PACKAGE, IMPORTS = "DataLoader", "torch", ("torch.utils.data",)
SHARED, PICKLED = "shared tensors", "pickled arrays"
PREFETCH = {"skew": 16, "tiny": 4, "text": 4, "nrrd": 4}  # otherwise the default, 2


def variants(workload: Workload) -> list[str]:
    if workload.name == "text":
        return [SHARED, PICKLED]
    return [SHARED if workload.large else PICKLED]


class SharedBatches(Batches):
    def __getitem__(self, number: int) -> list[Any]:
        import torch

        tensors = {}

        def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            like = torch.from_numpy(np.empty(0, dtype))
            if len(shape) == 1:
                return np.empty(shape, dtype)
            storage = torch.UntypedStorage._new_shared(int(np.prod(shape)) * like.element_size())
            tensor = like.set_(storage).view(shape)
            array = tensor.numpy()
            tensors[id(array)] = tensor
            return array

        self.empty = empty
        return [tensors.get(id(leaf), leaf) for leaf in super().__getitem__(number)]


def unchanged(batch: Any) -> Any:
    return batch


@contextlib.contextmanager
def opener(source: Any, workload: Workload, variant: str) -> Iterator[Any]:
    from torch.utils.data import DataLoader

    @contextlib.contextmanager
    def load() -> Iterator[Any]:
        loader = DataLoader(
            (SharedBatches if variant == SHARED else Batches)(source, workload),
            batch_size=None,
            collate_fn=unchanged,
            num_workers=workload.workers,
            prefetch_factor=PREFETCH.get(workload.name, 2),
            multiprocessing_context=workload.start_method,
        )
        yield iter(loader)

    yield load
