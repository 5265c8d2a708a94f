"""CPU that an idle loader uses in all its processes, in mid-epoch with its prefetch done.

"None" is taken as under a thousandth of a core, since the measurement itself costs a little.
"""

from benchmarks import sources
from benchmarks.contestants import DATALOADER, STOKER, prepare
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values
from benchmarks.trainer import touch
from benchmarks.tree import Tree

IDLE = "CPU ms a second"


def measure(runner: Runner) -> list[Figure]:
    contestants = [STOKER, DATALOADER]
    results = runner.compare(trial, contestants, once=contestants, seconds=0.5 if runner.quick else 3)
    return [versus(results, IDLE, DATALOADER, Target("value", "<", 1))]


def trial(contestant: str, seconds: float) -> Values:
    tree = Tree()
    with prepare(contestant)(sources.Tiny(), 1024) as loader:
        batches = iter(loader)
        for _ in range(10):
            touch(next(batches))
        tree.settle()
        return {IDLE: tree.cpu_share(seconds) * 1e3}
