"""A batch of 4 slow samples with 8 workers: how many of them work on the very first batch.

Each sample reports its process and when it ran. The figure counts the processes that were inside a sample of
the first batch when its earliest sample was half done.
"""

from benchmarks import sources
from benchmarks.contestants import DATALOADER, STOKER, prepare
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values

SAMPLE_SECONDS = 0.4
BUSY = "processes busy on the first batch"


def measure(runner: Runner) -> list[Figure]:
    results = runner.compare(trial, [STOKER, DATALOADER], once=[DATALOADER])
    return [versus(results, BUSY, DATALOADER, Target("value", "=", 4))]


def trial(contestant: str) -> Values:
    with prepare(contestant)(sources.Slow(SAMPLE_SECONDS), 4, workers=8) as loader:
        pids, starts, ends = (leaf.tolist() for leaf in next(iter(loader)))
    moment = min(starts) + SAMPLE_SECONDS / 2
    return {
        BUSY: len({pid for pid, start, end in zip(pids, starts, ends, strict=True) if start < moment < end})
    }
