"""A new process on a warm worker, with a million strings (84 MB): from connecting to the first batch.

The clock starts just before stoker.connect. Imports, torch's among them, and building the trainer's own copy
of the source are off it. Each job was left warm by an earlier process, whose cold time is shown too. The
ceiling is the same warm start with a source of one batch, which has no set-up to save.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks import sources
from benchmarks.contestants import STOKER, WORKERS, prepare
from benchmarks.pool import Pool
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values
from benchmarks.trainer import verify

BATCH_SIZE = 64
FACTORY, KEY, SMALL = "by Factory", "by key", "small source"


def measure(runner: Runner) -> list[Figure]:
    seconds = runner.compare(trial, [STOKER], strings=10_000 if runner.quick else 1_000_000)[STOKER]
    figures = []
    for way in FACTORY, KEY:
        label = f"first batch {way}, s"
        figures += [
            Figure(label, seconds[way], SMALL, seconds[SMALL], Target("value", "<=", 0.1)),
            Figure(label, seconds[way], "cold", seconds[f"cold {way}"]),
        ]
    return figures


def trial(contestant: str, strings: int) -> Values:
    counts, seconds = {SMALL: BATCH_SIZE, FACTORY: strings, KEY: strings}, {}
    spawn = multiprocessing.get_context("spawn")
    with Pool() as pool:
        worker = pool.start(WORKERS)
        new = {way: pool.enter_context(ProcessPoolExecutor(1, spawn)) for way in counts}
        for imports in [process.submit(prepare, contestant) for process in new.values()]:
            imports.result()
        for way, count in counts.items():
            arguments = worker.address(), pool.token, count, way == KEY
            seconds[f"cold {way}"] = first_batch(*arguments)
            seconds[way] = new[way].submit(first_batch, *arguments).result()
    return seconds


def first_batch(address: str, token: str, strings: int, by_key: bool) -> float:
    import stoker

    source = sources.Strings(strings) if by_key else stoker.Factory(sources.Strings, (strings,))
    started = time.perf_counter()
    with (
        stoker.connect(address, token=token) as cluster,
        stoker.Loader(source, BATCH_SIZE, cluster=cluster, key="strings" if by_key else None) as loader,
    ):
        batch = next(iter(loader))
        seconds = time.perf_counter() - started
    verify(batch, sources.Strings(BATCH_SIZE), 0, BATCH_SIZE)
    return seconds
