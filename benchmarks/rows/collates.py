"""`stoker.Stack()` and `stoker.Pad()` beside "stack" and "pad", on tiny samples and on texts as arrays.

The trainer takes batches as fast as it can, and does not read them.
"""

import stoker
from benchmarks import sources, throughput
from benchmarks.contestants import STOKER, WORKERS
from benchmarks.race.sources import Tokens
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values

NAMED = "the named collate"
WORKLOADS = {
    "Stack()": (sources.Tiny, 1024, stoker.Stack(), "stack"),
    "Pad()": (Tokens, 128, stoker.Pad(), "pad"),
    'Pad(-100, "left", 8)': (Tokens, 128, stoker.Pad(-100, "left", 8), "pad"),
}


def measure(runner: Runner) -> list[Figure]:
    figures = []
    for workload in WORKLOADS:
        results = runner.compare(
            trial, [STOKER, NAMED], workload=workload, seconds=0.2 if runner.quick else 2
        )
        figures.append(versus(results, "samples/s", NAMED, Target("ratio", ">=", 0.95), label=workload))
    return figures


def trial(contestant: str, workload: str, seconds: float) -> Values:
    make_source, batch_size, ours, named = WORKLOADS[workload]
    collate = named if contestant == NAMED else ours
    with stoker.Loader(make_source(), batch_size, collate=collate, workers=WORKERS) as loader:
        step = iter(loader).__next__
        throughput.repeat_for(seconds * throughput.WARM_UP, step)
        steps, elapsed = throughput.repeat_for(seconds, step)
    return {"samples/s": steps * batch_size / elapsed}
