"""One contestant on one workload that starts from files.

Loaders take many documents at a time, and then give a burst of batches. So the clock of a steady trial starts
in the middle of a burst, and runs for whole pairs of them. A sample is an image or a token, less padding.

A resume is timed from building the loader to its first batch. One rank has saved the state, and rank 0 of
two goes on from it, alone on the machine. A contestant that cannot do that goes on as one rank.
"""

import contextlib
import importlib.metadata
import itertools
import pickle
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from benchmarks.corpus import cache
from benchmarks.corpus.documents import ROW_GROUP, TEXT
from benchmarks.race.pipelines import check
from benchmarks.race.pipelines.job import ROW, Job
from benchmarks.race.trial import MEMORY, Trainer
from benchmarks.race.workloads import FIRST_BATCH, Workload
from benchmarks.runner import Values
from benchmarks.throughput import WARM_UP, repeat_for
from benchmarks.trainer import touch
from benchmarks.tree import Tree

LATER_WORLD = 2


class Saved(NamedTuple):
    state: Any
    first: set[int]  # the digests of the run's first rows
    following: set[int]  # and of those that came after the state, in one step of LATER_WORLD ranks


class FileTrainer(Trainer):
    def count(self) -> int:
        return check.count_tokens(self.batch) if self._workload.column else len(self.batch[-1])


def prepare(contestant: ModuleType, variant: str, workload: Workload) -> Saved | None:
    """All that is off the clock and is kept: the files, a peer's conversion of them, and the state."""
    job = Job(workload, variant)
    if not job.paths:
        raise FileNotFoundError(f"{job.data.folder} has lost its files: delete it")
    if convert := getattr(contestant, "converted", None):
        convert(job)
    return saved(contestant, job) if workload.depth and hasattr(contestant, "ELASTIC") else None


def saved(contestant: ModuleType, job: Job) -> Saved:
    def write(folder: Path) -> None:
        with contestant.load(replace(job, looks_up=True)) as (batches, save):
            first = check.digests(next(batches))
            for _ in range(job.workload.depth - 1):
                next(batches)
            state = pickle.loads(pickle.dumps(save()))
            following = set().union(*map(check.digests, itertools.islice(batches, LATER_WORLD)))
            (folder / "saved").write_bytes(pickle.dumps(Saved(state, first, following)))

    settings = job.data.name, job.variant, job.workload.depth, job.workload.workers
    code = importlib.metadata.version(contestant.PACKAGE), Path(contestant.__file__).read_text()
    name = f"state-{contestant.PACKAGE}-{zlib.crc32(repr((settings, code)).encode()):08x}"
    # Stoker's code changes without its version, so its state lasts for one race.
    folder = cache.folder(name, write, Path.cwd() if contestant.PACKAGE == "stoker" else None)
    return pickle.loads((folder / "saved").read_bytes())


@contextlib.contextmanager
def run(
    contestant: ModuleType, variant: str, workload: Workload, seconds: float, tree: Tree
) -> Iterator[Values]:
    """Gives the figures before the loader is closed. With no `seconds`, it ends with the first batch."""
    earlier, job = prepare(contestant, variant, workload), Job(workload, variant)
    if job.column == TEXT:
        job.tokens_of({TEXT: ""})  # loads the tokenizer
    if workload.depth:
        world = LATER_WORLD if getattr(contestant, "ELASTIC", True) else 1
        job = replace(job, world=world, state=earlier and earlier.state)
    elif own := getattr(contestant, "trial", None):
        yield own(job, seconds, tree)
        return
    started = time.perf_counter()
    with contestant.load(job) as (batches, _):
        trainer = FileTrainer(batches, workload, tree)
        trainer.take()
        touch(trainer.batch)
        values = {FIRST_BATCH: time.perf_counter() - started}
        if seconds and not workload.depth:
            values |= train(trainer, workload, seconds, burst_of(contestant, workload)) | {
                MEMORY: tree.megabytes()
            }
        (check.rows if job.column else check.images)(trainer.batch, job.data, workload.batch_size)
        if earlier:
            check_resumed(check.digests(trainer.batch), earlier, getattr(contestant, "EXACT", True))
        yield values


def burst_of(contestant: ModuleType, workload: Workload) -> int:
    """In batches."""
    if not workload.column:
        return workload.workers
    documents = workload.data
    records = min(getattr(contestant, "BURST", ROW_GROUP * workload.workers), documents.distinct)
    return round(len(documents.joined()) * records / documents.distinct / ROW / workload.batch_size)


def train(trainer: Trainer, workload: Workload, seconds: float, burst: int) -> Values:
    for _ in range(burst // 2):
        trainer.step()
    if workload.column != TEXT:  # where a burst takes longer than any warm-up
        repeat_for(seconds * WARM_UP, trainer.step, burst)
    trainer.start_clock()
    repeat_for(seconds, trainer.step, 2 * burst)
    return trainer.stop_clock()


def check_resumed(rows: set[int], earlier: Saved, exact: bool) -> None:
    if rows == earlier.first:
        raise AssertionError("the resumed run began anew")
    if exact and not rows <= earlier.following:
        raise AssertionError("the resumed run does not go on with the rows that would have come next")
