"""DALI's parallel external source: forked workers, in a pipeline on the CPU.

DALI pays for each sample that it handles, so it is mostly fastest when a whole batch, collated in NumPy, goes
through as one sample. A call for each sample spreads a batch over the workers, which helps under skew. The
outputs are read where they lie.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.race.workloads import Batches, Workload

TITLE, PACKAGE, IMPORTS = "DALI", "nvidia-dali-cuda120", ("nvidia.dali",)
WHOLE, PER_BATCH, PER_SAMPLE = "a batch as one sample", "a call a batch", "a call a sample"


def variants(workload: Workload) -> list[str]:
    return {"ready": [WHOLE, PER_BATCH], "skew": [PER_SAMPLE]}.get(workload.name, [WHOLE])


@contextlib.contextmanager
def opener(source: Any, workload: Workload, variant: str) -> Iterator[Any]:
    from nvidia.dali import Pipeline, fn

    batches, outputs = Batches(source, workload), len(workload.collated([source[0]]))

    def callback(info: Any) -> Any:
        if variant != PER_SAMPLE:
            return batches[info.iteration]
        *arrays, label = source[info.idx_in_epoch]
        return *arrays, np.array(label)

    def read(pipeline: Any) -> Iterator[Any]:
        while True:
            yield [np.asarray(leaf[0] if variant == WHOLE else leaf.as_tensor()) for leaf in pipeline.run()]

    @contextlib.contextmanager
    def load() -> Iterator[Any]:
        depth = {"ready": workload.workers + 1, "skew": 64}.get(workload.name, 2 * workload.workers)
        pipeline = Pipeline(
            batch_size=1 if variant == WHOLE else workload.batch_size,
            num_threads=workload.workers,
            device_id=None,
            py_num_workers=workload.workers,
            py_start_method=workload.start_method,
        )
        with pipeline:
            leaves = fn.external_source(
                callback,
                outputs,
                parallel=True,
                batch=variant == PER_BATCH,
                batch_info=variant == PER_BATCH or None,
                prefetch_queue_depth=depth,
            )
            pipeline.set_outputs(*leaves)
        pipeline.build()
        try:
            yield read(pipeline)
        finally:
            pipeline._shutdown()

    yield load
