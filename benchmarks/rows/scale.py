"""Samples that sleep for 20 ms, at batch 8, on 1, 4 and 16 workers of one executor each.

"Linear" is one worker's rate times the number of workers. The ceiling is the rate of a bare loop over the
source times that number. The job is warm on every worker before the clock starts. Starting 16 workers is
slow and the samples only sleep, so it runs once.
"""

import time

from benchmarks import sources, throughput
from benchmarks.contestants import CEILING, STOKER
from benchmarks.pool import Pool
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values

BATCH_SIZE, SAMPLE_SECONDS = 8, 0.02
# Times the clock's length. After a cold job each worker starts a new standby interpreter, all at once.
SETTLE = 3


def label(count: int) -> str:
    return f"samples/s, {count} worker{'s' if count > 1 else ''}"


def measure(runner: Runner) -> list[Figure]:
    counts, seconds = ([1, 4], 0.2) if runner.quick else ([1, 4, 16], 3)
    results = runner.compare(trial, [STOKER, CEILING], once=[STOKER, CEILING], counts=counts, seconds=seconds)
    ours, target = results[STOKER], Target("ratio", ">=", 0.9)
    return [
        *(Figure(label(n), ours[label(n)], "linear", n * ours[label(1)], target) for n in counts[1:]),
        *(versus(results, label(n), CEILING) for n in (1, counts[-1])),
    ]


def trial(contestant: str, counts: list[int], seconds: float) -> Values:
    source, rates = sources.Sleepy(SAMPLE_SECONDS), {}
    if contestant == CEILING:
        steps, elapsed = throughput.repeat_for(seconds, lambda: source[0])
        return {label(count): count * steps / elapsed for count in counts}
    with Pool() as pool:
        workers = [pool.start(1) for _ in range(max(counts))]
        with pool.warm_loader(workers, source, BATCH_SIZE):
            time.sleep(SETTLE * seconds)
        for count in counts:
            with pool.warm_loader(workers[:count], source, BATCH_SIZE) as loader:
                rates[label(count)] = throughput.steady(loader, source, BATCH_SIZE, seconds)["samples/s"]
    return rates
