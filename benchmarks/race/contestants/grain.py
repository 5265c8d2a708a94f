"""Grain: worker processes, which it spawns, or threads in the trainer.

The source gives whole batches, collated in NumPy, and arrays under 1 MB are pickled, which spares a segment
of shared memory for each. But in processes, Grain's own `batch` stacks large samples straight into shared
memory. Under skew the threads take single samples, with 256 in flight.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.race.workloads import THREADS, Batches, Workload

TITLE, PACKAGE, IMPORTS = "Grain", "grain", ("grain",)
PROCESSES = "processes"


def variants(workload: Workload) -> list[str]:
    return [THREADS] if workload.name == "skew" else [PROCESSES, THREADS]


def dataset(source: Any, workload: Workload, variant: str) -> Any:
    import grain

    size, workers, skew = workload.batch_size, workload.workers, workload.name == "skew"
    if variant == THREADS and skew:
        samples = grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(workers, 256))
        return samples.batch(size, batch_fn=workload.collated)
    if variant == THREADS:
        return grain.MapDataset.source(Batches(source, workload)).to_iter_dataset(
            grain.ReadOptions(workers, 2 * workers)
        )
    if workload.large:
        batches = grain.MapDataset.source(source).batch(size).to_iter_dataset(grain.ReadOptions(0, 0))
    else:
        batches = grain.experimental.WithOptionsIterDataset(
            grain.MapDataset.source(Batches(source, workload)).to_iter_dataset(grain.ReadOptions(0, 0)),
            grain.experimental.DatasetOptions(min_shm_size=1 << 20),
        )
    return batches.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))


def hide_jax() -> None:
    """From the processes that this one spawns. Grain does without it, and then starts sooner."""
    folder = tempfile.mkdtemp(dir=os.getcwd())
    Path(folder, "jax.py").write_text("raise ImportError")
    sys.path.insert(0, folder)


def set_up() -> None:
    from absl import flags
    from grain._src.python.dataset.transformations import process_prefetch

    flags.FLAGS.mark_as_parsed()  # Grain reads its flags
    process_prefetch._PROCESS_KILL_TIMEOUT_S = 0.1  # at the end it waits 25 s for a worker with a full pipe
    hide_jax()


@contextlib.contextmanager
def opener(source: Any, workload: Workload, variant: str) -> Iterator[Any]:
    set_up()

    @contextlib.contextmanager
    def load() -> Iterator[Any]:
        with contextlib.closing(iter(dataset(source, workload, variant))) as batches:
            batches.start_prefetch()
            yield batches

    yield load
