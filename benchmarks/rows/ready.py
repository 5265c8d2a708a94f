"""Ready-made 3x224x224 uint8 samples at batch 256: the cost of moving bytes."""

from benchmarks import throughput
from benchmarks.contestants import CEILING, DATALOADER
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner


def measure(runner: Runner) -> list[Figure]:
    results = throughput.compare(runner, "ready")
    return [
        versus(results, "GB/s", DATALOADER, Target("ratio", ">=", 6)),
        versus(results, "GB/s", CEILING, Target("ratio", ">=", 0.5)),
    ]
