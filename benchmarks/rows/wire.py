"""Ready-made images at batch 256 from one worker over loopback, beside a plain TCP socket.

The worker has 2 executors. The ceiling sends one collated batch again and again into shared memory, so it
pays for no callback and no collate. encrypt=True and ipc:// run once, beside the same ceiling.
"""

from benchmarks import plain_tcp, sources, throughput
from benchmarks.contestants import CEILING, STOKER, WORKERS
from benchmarks.pool import LOOPBACK, Pool
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values

BATCH_SIZE = 256
ENCRYPTED, IPC = "encrypt=True", "ipc://"


def measure(runner: Runner) -> list[Figure]:
    results = runner.compare(
        trial, [STOKER, CEILING, ENCRYPTED, IPC], once=[ENCRYPTED, IPC], seconds=0.2 if runner.quick else 4
    )
    ceiling = results[CEILING]["GB/s"]
    return [
        versus(results, "GB/s", CEILING, Target("ratio", ">=", 0.7)),
        *(Figure(f"GB/s, {way}", results[way]["GB/s"], CEILING, ceiling) for way in (ENCRYPTED, IPC)),
    ]


def trial(contestant: str, seconds: float) -> Values:
    if contestant == CEILING:
        return plain_tcp.ceiling(LOOPBACK, BATCH_SIZE, seconds)
    source = sources.Ready()
    with Pool() as pool:
        worker = pool.start(WORKERS, None if contestant == IPC else LOOPBACK)
        with pool.warm_loader([worker], source, BATCH_SIZE, encrypt=contestant == ENCRYPTED) as loader:
            return throughput.steady(loader, source, BATCH_SIZE, seconds)
