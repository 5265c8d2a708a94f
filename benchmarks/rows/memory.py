"""Memory of all the loader's processes and the trainer: over 20 epochs, and at 10 times the length.

It is read with prefetch done, and "level" is taken as within 5%. The epochs are shuffled passes over
ready-made images. The lengths are 1 and 10 million tiny samples, shuffled, from a source that itself does not
grow: enough for a few bytes a sample to show.
"""

from benchmarks import sources
from benchmarks.contestants import STOKER, prepare
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values
from benchmarks.trainer import touch
from benchmarks.tree import Tree


def measure(runner: Runner) -> list[Figure]:
    epochs, samples, steps = (4, 256, 10) if runner.quick else (20, 8192, 900)
    passes = runner.run(epochs_trial, STOKER, epochs=epochs, length=samples)
    short, long = (runner.run(length_trial, STOKER, length=n, steps=steps)["MB"] for n in (10**6, 10**7))
    level = Target("ratio", "<=", 1.05)
    return [
        Figure(f"MB after epoch {epochs}", passes["last MB"], "after epoch 2", passes["second MB"], level),
        Figure("MB at 10M samples", long, "at 1M", short, level),
    ]


def epochs_trial(contestant: str, epochs: int, length: int) -> Values:
    tree, readings = Tree(), []
    with prepare(contestant)(sources.Ready(length), 32, shuffle=True) as loader:
        for _ in range(epochs):
            for batch in loader:
                touch(batch)
            tree.settle()
            readings.append(tree.megabytes())
    return {
        "first MB": readings[0],
        "second MB": readings[1],
        "last MB": readings[-1],
        "most MB": max(readings),
    }


def length_trial(contestant: str, length: int, steps: int) -> Values:
    tree = Tree()
    with prepare(contestant)(sources.Tiny(length), 1024, shuffle=True) as loader:
        batches = iter(loader)
        for _ in range(steps):
            touch(next(batches))
        tree.settle()
        return {"MB": tree.megabytes()}
