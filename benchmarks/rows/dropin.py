"""`stoker.torch.DataLoader` beside torch's, with the same arguments: ready-made images, and tiny samples."""

from benchmarks import sources, throughput
from benchmarks.contestants import DATALOADER, DROP_IN, STOKER, prepare
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values

WORKLOADS = {"ready": (sources.Ready, 256), "tiny": (sources.Tiny, 1024)}


def measure(runner: Runner) -> list[Figure]:
    figures = []
    for workload, unit in ("ready", "GB/s"), ("tiny", "samples/s"):
        seconds = 0.2 if runner.quick else 2
        results = runner.compare(trial, [DROP_IN, DATALOADER], workload=workload, seconds=seconds)
        figures.append(
            versus(results | {STOKER: results[DROP_IN]}, unit, DATALOADER, Target("ratio", ">=", 1))
        )
    return figures


def trial(contestant: str, workload: str, seconds: float) -> Values:
    make_source, batch_size = WORKLOADS[workload]
    source = make_source()
    with prepare(contestant)(source, batch_size) as loader:
        return throughput.steady(loader, source, batch_size, seconds)
