"""JPEG decode and resize at batch 64: what the loader takes from a real callback."""

from benchmarks import throughput
from benchmarks.contestants import CEILING, DATALOADER
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner


def measure(runner: Runner) -> list[Figure]:
    results = throughput.compare(runner, "jpeg")
    return [
        versus(results, "samples/s", DATALOADER, Target("ratio", ">=", 1)),
        versus(results, "samples/s", CEILING, Target("ratio", ">=", 0.9)),
    ]
