"""Ready-made images at batch 256, from 14 workers onto a GPU.

DataLoader has `pin_memory`, and its batches are copied with `non_blocking`. The ceiling copies one pinned
batch again and again, so it is the bus's rate, with no worker writing to memory beside it.
"""

from benchmarks import gpu, sources, throughput
from benchmarks.contestants import CEILING, DATALOADER, STOKER
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values


def measure(runner: Runner) -> list[Figure]:
    return figures(runner, gpu.required())


def figures(runner: Runner, device: str, seconds: float = 5) -> list[Figure]:
    setting = gpu.setting(runner, device) | {"seconds": 0.05 if runner.quick else seconds}
    results = runner.compare(trial, [STOKER, DATALOADER, CEILING], **setting)
    return [
        versus(results, "GB/s", CEILING, Target("value", ">=", 40)),
        versus(results, "GB/s", DATALOADER, Target("ratio", ">=", 10)),
    ]


def trial(contestant: str, device: str, workers: int, batch_size: int, seconds: float) -> Values:
    import torch

    source = sources.Ready()
    batch = torch.utils.data.default_collate([source[index] for index in range(batch_size)])
    if contestant == CEILING:
        pinned = [leaf.pin_memory() if device == "cuda" else leaf for leaf in batch]
        pairs = [(torch.empty_like(leaf, device=device), leaf) for leaf in pinned]
        rate = gpu.rate(device, seconds, lambda: [to.copy_(leaf, non_blocking=True) for to, leaf in pairs])
    else:
        with gpu.batches(contestant, source, batch_size, device, workers) as take:
            rate = gpu.rate(device, seconds, take)
    return throughput.rates(rate, batch_size, sum(leaf.nbytes for leaf in batch))
