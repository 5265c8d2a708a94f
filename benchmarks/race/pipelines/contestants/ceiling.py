"""A bare process on each core, which hands nothing over.

It calls the tokenizer or the decoder on data in memory, or reads ready tokens and does not pack them.
What a resume is held to is Stoker's own first start, on the same world size.
"""

import itertools
from collections.abc import Callable, Iterator

from benchmarks.corpus.documents import TEXT, TOKENS
from benchmarks.corpus.photographs import decoded
from benchmarks.race.contestants.ceiling import Step, side_by_side
from benchmarks.race.pipelines.contestants import stoker
from benchmarks.race.pipelines.job import Job
from benchmarks.race.workloads import Workload
from benchmarks.runner import Values
from benchmarks.tree import Tree

TITLE, PACKAGE, IMPORTS = "Ceiling", "numpy", stoker.IMPORTS
BARE = {TEXT: "the bare tokenizer", TOKENS: "the bare reader", None: "the bare decoder"}

load = stoker.load


def variants(workload: Workload) -> list[str]:
    return ["Stoker's first start" if workload.depth else BARE[workload.column]]


def notes(workload: Workload) -> list[str]:
    return [f"is {variants(workload)[0]}"]


def trial(job: Job, seconds: float, tree: Tree) -> Values:
    steps: Callable[[Job], Iterator[Step]] = {TEXT: tokenise, TOKENS: read, None: decode}[job.column]
    return side_by_side(lambda: steps(job), job.workload.workers, seconds, tree)


def tokenise(job: Job) -> Iterator[Step]:
    for tokens in map(job.tokens_of.tokenise, itertools.cycle(job.data.values(TEXT))):
        yield len(tokens), tokens.nbytes


def read(job: Job) -> Iterator[Step]:
    import pyarrow.parquet as pq

    for file in map(pq.ParquetFile, itertools.cycle(job.paths)):
        for group in range(file.num_row_groups):
            tokens = file.read_row_group(group, use_threads=False)[TOKENS].chunk(0).values
            yield len(tokens), tokens.nbytes


def decode(job: Job) -> Iterator[Step]:
    for jpeg in itertools.cycle(job.data.jpegs()):
        yield 1, decoded(jpeg).nbytes
