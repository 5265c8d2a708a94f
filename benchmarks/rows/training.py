"""ResNet training in bf16 on ready-made images from 14 workers, beside a batch that is already on the GPU.

Each step turns uint8 into channels-last floats, and runs forward, backward and SGD with momentum. Both rates
come from one process and model, so they have the same kernels. The resident batch is timed before the loader
is built and after it is closed, and its rate is the mean of the two. A smoke run shrinks the images.
"""

from collections.abc import Callable
from typing import Any

from benchmarks import gpu, sources
from benchmarks.contestants import STOKER
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values

CASES = (18, 64), (18, 256), (50, 256)  # depth and batch size
RESIDENT = "on the GPU"


def measure(runner: Runner) -> list[Figure]:
    return figures(runner, gpu.required())


def figures(runner: Runner, device: str, seconds: float = 5, cases: int | None = None) -> list[Figure]:
    side, seconds = (32, 0.01) if runner.quick else (224, seconds)
    found = []
    for depth, batch_size in CASES[:cases]:
        setting = gpu.setting(runner, device, batch_size)
        rates = runner.compare(trial, [STOKER], depth=depth, side=side, seconds=seconds, **setting)[STOKER]
        label = f"ResNet-{depth} at batch {setting['batch_size']}, images/s"
        found.append(Figure(label, rates["loaded"], RESIDENT, rates["resident"], Target("ratio", ">=", 0.99)))
    return found


def trial(
    contestant: str, device: str, workers: int, depth: int, batch_size: int, side: int, seconds: float
) -> Values:
    import torch

    source = sources.Cycle(sources.Ready().items[..., :side, :side].copy())
    samples = [source[index] for index in range(batch_size)]
    resident = [leaf.to(device) for leaf in torch.utils.data.default_collate(samples)]
    train = trainer(depth, device)
    train(*resident)  # cuDNN chooses its kernels here, which could take up all of a warm-up
    before = gpu.rate(device, seconds, lambda: train(*resident))
    with gpu.batches(contestant, source, batch_size, device, workers) as take:
        loaded = gpu.rate(device, seconds, lambda: train(*take()))
    after = gpu.rate(device, seconds, lambda: train(*resident))
    if not train(*resident).isfinite():
        raise AssertionError("the loss is not finite, and a GPU runs faster on such numbers")
    return {"loaded": loaded * batch_size, "resident": (before + after) / 2 * batch_size}


def trainer(depth: int, device: str) -> Callable[[Any, Any], Any]:
    """A function that makes one step and returns its loss, without waiting for the device."""
    import torch

    from benchmarks.resnet import CLASSES, resnet

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    model = resnet(depth).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def train(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        inputs = images.to(torch.bfloat16, memory_format=torch.channels_last).div_(255)
        with torch.autocast(device, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels % CLASSES)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train
