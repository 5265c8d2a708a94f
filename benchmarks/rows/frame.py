"""A pandas frame of a million rows, forked: pickles, construction and time to the first batch.

Both times count from just before construction. Pickles are counted in every process, until the loader closes.
"""

import os
import tempfile
import time

import numpy as np

from benchmarks import sources
from benchmarks.contestants import DATALOADER, STOKER, prepare
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values
from benchmarks.trainer import verify

BATCH_SIZE = 64


def measure(runner: Runner) -> list[Figure]:
    results = runner.compare(trial, [STOKER, DATALOADER], rows=10_000 if runner.quick else 1_000_000)
    return [
        versus(results, "times pickled", DATALOADER, Target("value", "=", 0)),
        Figure("construction, s", results[STOKER]["construction, s"], target=Target("value", "<", 0.1)),
        versus(results, "first batch, s", DATALOADER, Target("excess", "<=", 0.3)),
    ]


def trial(contestant: str, rows: int) -> Values:
    import pandas as pd  # here, so that the other rows' trainers do not carry it

    open_loader = prepare(contestant)
    names = [f"customer-{number}" for number in range(rows)]
    frame = pd.DataFrame({"customer": names, "price": np.random.default_rng(0).random(rows)})
    with tempfile.NamedTemporaryFile() as tally:
        source = sources.Frame(frame, tally.name)
        started = time.perf_counter()
        with open_loader(source, BATCH_SIZE) as loader:
            construction = time.perf_counter() - started
            batches = iter(loader)
            batch = next(batches)
            first_batch = time.perf_counter() - started
        verify(batch, source, 0, BATCH_SIZE)
        pickles = os.path.getsize(tally.name)
    return {"times pickled": pickles, "construction, s": construction, "first batch, s": first_batch}
