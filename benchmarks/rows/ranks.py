"""The CPU time and the bytes read of 8 ranks, beside those of one rank, for the same global batches.

The ranks are processes, which read Parquet files on a loopback HTTP store, packed into rows of 2,048, 64 rows
a step. The files are the race's text, which is tokenised, or its ready tokens. The pool is two workers on
`tcp://`, with one executor each. The time is that of all processes but the store. It starts when the loaders
have prefetched all that they will, and ends when they have done so again, so it covers as much work as was
taken. The bytes are those of the whole run. No rank waits for the others. It runs once.
"""

import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from threading import BrokenBarrierError
from typing import Any

from benchmarks import trainer
from benchmarks.corpus.documents import TEXT, TOKENS, Documents, Tokenise, TokensOf, warm_up
from benchmarks.pool import PATIENCE_SECONDS, Pool, address_of
from benchmarks.report import Figure, Target
from benchmarks.rows import _store
from benchmarks.runner import TIMEOUT_SECONDS, Runner, TrialError, UnavailableError, Values
from benchmarks.tree import Tree
from stoker_protocol.net import node_files

RANKS, GLOBAL_BATCH, ROW = 8, 64, 2048
POOL, NODE = "pool", "node"
STEPS = {TEXT: 87, TOKENS: 696}  # whole rounds
CPU, READ, DIGEST = "s of CPU", "MB read", "digest"


def measure(runner: Runner) -> list[Figure]:
    if missing := [name for name in ("pyarrow", "tokenizers") if not importlib.util.find_spec(name)]:
        raise UnavailableError(f"it needs {' and '.join(missing)}")
    cases = [(TEXT, NODE)] if runner.quick else itertools.product(STEPS, (POOL, NODE))
    return [figure for column, cluster in cases for figure in compare(runner, cluster, column)]


def compare(runner: Runner, cluster: str, column: str) -> list[Figure]:
    documents, ranks = (Documents().shrunk(), 2) if runner.quick else (Documents(), RANKS)
    names = [os.path.relpath(path, documents.folder) for path in documents.paths(column)]
    steps = 2 if runner.quick else STEPS[column]
    tokenizer = Tokenise.of(documents).path if column == TEXT else None

    def run(count: int) -> Values:
        with _store.serving(documents.folder) as store:
            urls = [f"{store.url}/{name}" for name in names]
            values = runner.run(trial, cluster, ranks=count, urls=urls, tokenizer=tokenizer, steps=steps)
        return values | {READ: store.sent / 1e6}

    alone, many = run(1), run(ranks)
    if not alone[DIGEST] or alone[DIGEST] != many[DIGEST]:
        raise TrialError(f"{ranks} ranks had no global batches, or others than one rank", "")
    return [
        Figure(f"{name}, {column}, {cluster}", many[name], "one rank", alone[name], Target("ratio", "<", 1.3))
        for name in (CPU, READ)
    ]


def trial(contestant: str, ranks: int, urls: list[str], tokenizer: str | None, steps: int) -> Values:
    import stoker

    tokens_of = TokensOf(Tokenise(tokenizer) if tokenizer else None)
    source = stoker.read(urls).map(tokens_of).pack(ROW)
    tree, forking = Tree(), multiprocessing.get_context("fork")
    barrier, digest = forking.Barrier(ranks + 1), forking.Value("Q")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with Pool() as pool:
        if contestant == POOL:
            address = address_of([pool.start(1), pool.start(1)])
            os.environ["STOKER_TOKEN"] = pool.token
        else:
            address = pool.enter_context(own_node())
        options = {"cluster": address, "steps": steps, "worker_init": functools.partial(warm_up, tokens_of)}
        for rank in range(ranks):
            process = forking.Process(target=train, args=(source, (rank, ranks), options, barrier, digest))
            process.start()
            pool.callback(process.join, PATIENCE_SECONDS)
        pool.callback(barrier.abort)
        barrier.wait(TIMEOUT_SECONDS)
        tree.settle(TIMEOUT_SECONDS)
        used = tree.cpu_clock()
        barrier.wait(PATIENCE_SECONDS)
        barrier.wait(TIMEOUT_SECONDS)
        tree.settle(TIMEOUT_SECONDS)
        return {CPU: used(), DIGEST: digest.value}


@contextlib.contextmanager
def own_node() -> Iterator[str]:
    """In a TMPDIR of its own, the worker is none of the user's, and nobody else's is stopped."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TMPDIR=folder, STOKER_NODE_IDLE_SECONDS="10")
        try:
            yield NODE
        finally:
            if node_files.folder().parent == Path(folder):
                subprocess.run([sys.executable, "-m", "stoker", "node", "--stop"], check=True)


def train(source: Any, shard: tuple[int, int], options: dict[str, Any], barrier: Any, digest: Any) -> None:
    """It stays until the barrier is broken, so that its processes' clocks can be read."""
    import stoker

    size, own = GLOBAL_BATCH // shard[1], 0
    with contextlib.ExitStack() as stack, contextlib.suppress(BrokenBarrierError):
        stack.callback(barrier.abort)
        loader = stoker.Loader(source, size, shuffle=True, drop_last=True, shard=shard, **options)
        stack.enter_context(loader)
        loader.block_till_ready_async_prefetch()
        barrier.wait()
        barrier.wait()
        for step, batch in enumerate(loader, 1):
            trainer.touch(batch.values())
            own += step * int(batch["tokens"][:, ::256].sum())
        with digest.get_lock():
            digest.value += own
        barrier.wait()
        barrier.wait()
