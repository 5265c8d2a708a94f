"""`stoker.torch.DataLoader` beside torch's, with the same arguments: ready-made images, and tiny samples."""

from benchmarks import throughput
from benchmarks.contestants import DATALOADER, DROP_IN, STOKER
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner


def measure(runner: Runner) -> list[Figure]:
    figures = []
    for workload, unit in ("ready", "GB/s"), ("tiny", "samples/s"):
        seconds = 0.2 if runner.quick else 2
        results = runner.compare(throughput.trial, [DROP_IN, DATALOADER], workload=workload, seconds=seconds)
        figures.append(
            versus(results | {STOKER: results[DROP_IN]}, unit, DATALOADER, Target("ratio", ">=", 1))
        )
    return figures
