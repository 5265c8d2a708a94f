"""CPU that the loader takes in the training process, for batches of 74 kB and of 39 MB.

It is the CPU time of all the process's threads in the `tiny` and `ready` trials, less the time that the
trainer spends touching pages. That leaves next(), dropping the batch, and any background thread. The touching
is shown too, since it pays the page faults of a loader that maps fresh memory for each batch.
"""

from benchmarks import throughput
from benchmarks.contestants import DATALOADER
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner


def measure(runner: Runner) -> list[Figure]:
    small = throughput.compare(runner, "tiny", ceiling=False)
    large = throughput.compare(runner, "ready", ceiling=False)
    target = Target("value", "<", 0.3)
    return [
        versus(small, "loader_ms", DATALOADER, target, label="ms a small batch"),
        versus(large, "loader_ms", DATALOADER, target, label="ms a large batch"),
        versus(large, "touch_ms", DATALOADER, label="ms to touch a large batch"),
    ]
