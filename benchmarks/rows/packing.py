"""How full `best_fit` makes its rows, and how much padding the batches of `bucket` need.

The samples are the race's texts of 8 to 2,048 tokens, in Stoker's default windows. The figures are counted
in the batches of one pass, which must have every token. They do not depend on the machine, so it runs once.
"""

import numpy as np

from benchmarks.contestants import STOKER
from benchmarks.race.sources import Tokens
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, Values

ROWS, BUDGETS = (2048, 4096), (8192, 16384)


def measure(runner: Runner) -> list[Figure]:
    values = runner.run(trial, STOKER, count=1024 if runner.quick else 16 * 1024)
    full, padded = Target("value", ">=", 99), Target("value", "<", 8)
    return [Figure(name, value, target=full if "full" in name else padded) for name, value in values.items()]


def trial(contestant: str, count: int) -> Values:
    import stoker

    source = Tokens()
    samples = [source[index][0] for index in range(count)]
    tokens, start, values = sum(map(len, samples)), stoker.Pipeline(samples), {}

    def share_of_tokens(batches: list[np.ndarray]) -> float:
        if (found := sum(map(np.count_nonzero, batches))) != tokens:
            raise AssertionError(f"a pass has {found} of {tokens} tokens")
        return 100 * tokens / sum(batch.size for batch in batches)

    for length in ROWS:
        with stoker.Loader(start.pack(length, method="best_fit"), 32, shuffle=True) as loader:
            batches = [batch["tokens"].copy() for batch in loader]
        values[f"% full, best_fit into {length:,}"] = share_of_tokens(batches)
    for budget in BUDGETS:
        with stoker.Loader(start.bucket(budget), None, shuffle=True, collate="pad") as loader:
            batches = [padded.copy() for padded, _ in loader]
        values[f"% padding, buckets of {budget:,}"] = 100 - share_of_tokens(batches)
    return values
