"""Windows on workers: made once for all ranks, dropped when spent, and made again when lost."""

import itertools
import math
import os
import subprocess
import sys
import time
from collections import Counter

import cluster_fixtures
import corpora
import node_workers
import numpy as np
import psutil
import pytest
from file_server import FileServer
from oracle import flat, warnings_in

import stoker
from stoker import Pipeline

node = node_workers.node
connect, serve, token_and_log = (
    cluster_fixtures.connect,
    cluster_fixtures.serve,
    cluster_fixtures.token_and_log,
)


def id_of(record):
    return record["id"]


def in_step(loaders, steps=None):
    return [item for step in itertools.islice(zip(*loaders, strict=True), steps) for item in flat(step)]


@pytest.mark.long_after_first
@pytest.mark.parametrize("pool", ["node", "tcp"])
def test_ranks_read_and_make_each_window_once(serve, connect, closing, journal, tmp_path, pool):
    def keep(record):
        journal.note("made", record["id"])
        return True

    def late(record):
        journal.note("mapped", record["id"])
        return record["id"]

    cluster = "node" if pool == "node" else connect(serve(), serve(), serve())
    corpora.shards(tmp_path / "files", "tar", 40, 40)  # so many that none is read ahead for a second pass
    server = closing(FileServer(tmp_path / "files"))
    pipeline = stoker.read(server.url + "/{0000..0039}.tar").map(lambda record: {"id": int(record["id"])})
    pipeline = pipeline.filter(keep).map(late).windows(records=10, per_round=2)
    ranks = [
        closing(stoker.Loader(pipeline, 4, shuffle=True, shard=(rank, 4), cluster=cluster, prefetch=2))
        for rank in range(4)
    ]
    assert len(set(in_step(ranks, 15))) == 240
    assert (
        set(Counter(journal.values("made")).values())
        == set(Counter(journal.values("mapped")).values())
        == {1}
    )
    sent, names = server.bytes_sent, {request.name for request in server.gets}
    assert sent <= sum((tmp_path / "files" / name.lstrip("/")).stat().st_size for name in names)


@pytest.mark.long
def test_heavy_maps_leave_their_homes_and_a_lost_home_costs_nothing(serve, connect, closing, corpus):
    def heavy(record):
        time.sleep(0.004)
        return record["id"], os.getsid(0)

    workers = [serve(executors=1) for _ in range(3)]
    pipeline = corpus(1, 900, extension="jsonl.gz").filter(lambda _: True).map(heavy)
    batches = iter(closing(stoker.Loader(pipeline, 6, cluster=connect(*workers), prefetch=8)))
    head = list(itertools.islice(batches, 60))
    assert len(set(flat(sessions for _, sessions in head))) == 3
    for worker in workers[:2]:
        worker.kill()
        head += itertools.islice(batches, 30)
    assert flat(ids for ids, _ in [*head, *batches]) == list(range(900))


def kept_windows():
    links = (
        os.readlink(f"/proc/{child.pid}/fd/{fd}")
        for child in psutil.Process().children()
        for fd in os.listdir(f"/proc/{child.pid}/fd")
    )
    try:
        return sum("stoker-window" in link for link in links)
    except FileNotFoundError:
        return kept_windows()


@pytest.mark.parametrize("shard", [(0, 1), (1, 2)])
def test_spent_windows_are_dropped(load, corpus, shard):
    loader = load(corpus().filter(bool).map(id_of), 4, shuffle=True, steps=math.inf, shard=shard, prefetch=2)
    counts = [kept_windows() for _ in itertools.islice(loader, 150)]
    assert 0 < max(counts) < 25
    loader.close()


def test_windows_beyond_the_memory_are_made_again_with_a_warning(load, caplog, workers):
    pipeline = (
        Pipeline(range(64))
        .flat_map(lambda number: [np.full(10_000, number)])
        .map(lambda row: row[0])
        .windows(records=8)
    )
    assert flat(load(pipeline, 2, shuffle=True, memory=2 << 20, workers=workers)) == flat(
        load(pipeline, 2, shuffle=True, workers=0)
    )
    assert ["do not fit into 2 MiB" in text for text in warnings_in(caplog)] == [True]


def test_the_first_batch_opens_only_its_rounds_files(load, tmp_path):
    corpora.shards(tmp_path, "jsonl", 60, 10)
    with FileServer(tmp_path) as server:
        pipeline = stoker.read(server.url + "/{0000..0059}.jsonl").map(id_of)
        next(iter(load(pipeline, 4, shuffle=True, prefetch=1)))
        assert 8 <= len({request.name for request in server.gets}) < 40


@pytest.mark.parametrize(
    "change", [lambda p: p.pack(5), lambda p: p.map(lambda t: t * 2).pack(4), lambda p: p.pack(4, pad=9)]
)
def test_a_key_does_not_vouch_for_the_steps(load, change):
    start = Pipeline([[1, 2, 3]])
    load(start.pack(4), key="one")
    assert (
        next(iter(load(change(start), None, key="one")))["tokens"].tolist()
        == next(iter(change(start)))["tokens"].tolist()
    )


@pytest.mark.long
def test_more_windows_than_descriptors_are_slow_and_right():
    code = """
import resource, stoker
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
pipeline = stoker.Pipeline(range(1200)).filter(lambda _: True).windows(records=2, per_round=300)
with stoker.Loader(pipeline, 16, shuffle=True, workers=2) as loader:
    assert sorted(number for batch in loader for number in batch.tolist()) == list(range(1200))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=50)
    assert result.returncode == 0, result.stderr
    assert "Raise `ulimit -n`" in result.stderr
