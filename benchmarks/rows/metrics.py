"""What metrics cost on tiny samples at batch 1024, from one worker that is scraped every second.

Two runs differ by more than the target, so the cost is clocked directly: the CPU time of the worker's
counting, readings and answers to scrapes, as a share of that of the trainer, its receiver and all the
worker's processes. The clock's own cost counts against it. The rate without a metrics port is for context.
"""

import array
import contextlib
import threading
from http.client import HTTPConnection

from benchmarks import metered, sources, throughput
from benchmarks.contestants import STOKER, WORKERS
from benchmarks.pool import LOOPBACK, Pool, Worker
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values
from benchmarks.tree import Tree, cpu_seconds

BATCH_SIZE = 1024
UNSCRAPED = "no metrics port"
COST = "% of CPU"


def measure(runner: Runner) -> list[Figure]:
    results = runner.compare(trial, [STOKER, UNSCRAPED], seconds=0.2 if runner.quick else 4)
    return [
        Figure(COST, results[STOKER][COST], target=Target("value", "<", 2)),
        versus(results, "samples/s", UNSCRAPED),
    ]


def trial(contestant: str, seconds: float) -> Values:
    tree, source = Tree(), sources.Tiny()
    with Pool() as pool:
        scraped = {"program": ["-P", metered.__file__], "flags": ["--metrics-port", "0"]}
        worker = pool.start(WORKERS, **scraped if contestant == STOKER else {})
        with pool.warm_loader([worker], source, BATCH_SIZE) as loader:
            if contestant == UNSCRAPED:
                return throughput.steady(loader, source, BATCH_SIZE, seconds)
            stop = threading.Event()
            scraper = threading.Thread(target=scrape_until, args=(worker, stop))
            before = cpu_so_far(worker, tree)
            scraper.start()
            try:
                values = throughput.steady(loader, source, BATCH_SIZE, seconds)
            finally:
                stop.set()
                scraper.join()
            metrics, everything = (b - a for a, b in zip(before, cpu_so_far(worker, tree), strict=True))
            if b"stoker_worker_samples_total" not in scrape(worker):
                raise RuntimeError("the worker serves no metrics")
            return values | {COST: 100 * metrics / everything}


def cpu_so_far(worker: Worker, tree: Tree) -> tuple[float, float]:
    """For metrics, and in all."""
    return array.array("d", (worker.folder / metered.FILE).read_bytes())[0], sum(
        map(cpu_seconds, tree.pids())
    )


def scrape(worker: Worker) -> bytes:
    with contextlib.closing(HTTPConnection(LOOPBACK, worker.listening()["metrics_port"])) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read()


def scrape_until(worker: Worker, stop: threading.Event) -> None:
    while scrape(worker) and not stop.wait(1):
        pass
