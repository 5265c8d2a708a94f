"""Ray Data: one long task a worker, which streams blocks of whole batches, collated in NumPy.

That spares Ray a task for each block, and slicing blocks into batches, but the batches come in any order.
Starting Ray and its worker processes is off the clock. One instance serves all the trials of a run, so its
memory includes what earlier trials touched of the object store.

Ray runs only in a network namespace that has nothing but loopback.
"""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.pool import LOOPBACK, wait_for
from benchmarks.race import isolation
from benchmarks.race.workloads import Batches, Workload
from stoker_protocol.system import machine

TITLE, PACKAGE, IMPORTS = "Ray Data", "ray", ()
ORDERED = False
BATCHES_A_BLOCK = {"tiny": 64, "text": 32, "arrays": 32, "nrrd": 2}  # otherwise 1
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray from looking for an address
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


def variants(workload: Workload) -> list[str]:
    return [] if workload.ranks else ["streaming tasks"]  # forked ranks cannot use this process's Ray


def start() -> None:
    isolation.require()
    os.environ.update(ENVIRONMENT)
    import ray
    from ray._private import accelerators, node

    def no_dashboard(self: Any, **_: Any) -> None:
        self._webui_url = ""

    # Even with these options, the dashboard's process would start, and ask for a cloud's metadata.
    # So would the search for accelerators, unless each kind is declared absent.
    with mock.patch.object(node.Node, "start_api_server", no_dashboard):
        ray.init(
            "local",
            num_cpus=machine.usable_cores(),
            num_gpus=0,
            resources=dict.fromkeys(accelerators.get_all_accelerator_resource_names() - {"GPU"}, 0),
            object_store_memory=(4 + machine.usable_cores()) << 28,
            _system_config={"idle_worker_killing_time_threshold_ms": 10_000},  # more workers than cores stay
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address=LOOPBACK,
            _temp_dir=tempfile.mkdtemp(prefix="", dir=os.getcwd()),
        )


def on_each_worker(workload: Workload, function: Any, *arguments: Any) -> Iterator[Any]:
    import ray

    tasks = ray.data.from_items(
        [{"id": id} for id in range(workload.workers)], override_num_blocks=workload.workers
    )
    cores = min(1, machine.usable_cores() / workload.workers)
    blocks = tasks.map_batches(function, fn_args=arguments, batch_size=None, num_cpus=cores)
    return iter(blocks.iter_batches(batch_size=None, prefetch_batches=2))


def meet(task: dict[str, Any], folder: str, workers: int) -> dict[str, Any]:
    Path(folder, str(task["id"][0])).touch()
    wait_for("Ray's other workers", lambda: len(os.listdir(folder)) == workers)
    return task


@functools.lru_cache(1)
def fetch(held: Any) -> Batches:
    """Once in each of Ray's processes."""
    import ray

    return ray.get(held)


def produce(
    task: dict[str, Any], held: Any, workers: int, rows: int, blocks: int | None, open_while: str
) -> Any:
    batches = fetch(held)
    for block in itertools.islice(itertools.count(int(task["id"][0]), workers), blocks):
        if not os.path.exists(open_while):
            return
        columns = zip(*(batches[block * rows + row] for row in range(rows)), strict=True)
        yield {
            str(number): column[0][None] if rows == 1 else list(column)
            for number, column in enumerate(columns)
        }


def unpack(blocks: Iterator[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(zip(*block.values(), strict=True) for block in blocks)


@contextlib.contextmanager
def opener(source: Any, workload: Workload, variant: str) -> Iterator[Any]:
    import ray

    batches, rows = Batches(source, workload), BATCHES_A_BLOCK.get(workload.name, 1)
    put = functools.cache(lambda: ray.put(batches))

    @contextlib.contextmanager
    def load() -> Iterator[Any]:
        # At start-up the tasks end after one block, so that the loaders can share Ray's worker processes.
        count = 1 if workload.loaders else None
        with tempfile.TemporaryDirectory(dir=os.getcwd()) as folder, ThreadPoolExecutor(1) as starter:
            blocks = on_each_worker(workload, produce, put(), workload.workers, rows, count, folder)
            first = starter.submit(next, blocks)  # a dataset begins only when it is first asked
            yield unpack(itertools.chain((each.result() for each in [first]), blocks))
        for _ in blocks:  # the tasks now end by themselves; cancelling them would cost Ray its processes
            pass

    block_bytes = rows * sum(np.asarray(leaf).nbytes for leaf in batches[0])
    with tempfile.TemporaryDirectory(dir=os.getcwd()) as folder:
        ray.data.DataContext.get_current().target_max_block_size = 1 << 20
        list(on_each_worker(workload, meet, folder, workload.workers))
    ray.data.DataContext.get_current().target_max_block_size = block_bytes * 4 // 5
    yield load
