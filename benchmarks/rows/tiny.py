"""Samples of 16 floats and a label at batch 1024: the cost of each sample."""

from benchmarks import throughput
from benchmarks.contestants import CEILING, DATALOADER
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner


def measure(runner: Runner) -> list[Figure]:
    results = throughput.compare(runner, "tiny")
    return [
        versus(results, "samples/s", DATALOADER, Target("ratio", ">=", 10)),
        versus(results, "samples/s", CEILING),
    ]
