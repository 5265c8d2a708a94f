"""`split_cases.py LIBRARY ADDRESS` splits that library's datasets, written as its docs have them."""

import itertools
import json
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest

import stoker

HERE = Path.cwd()
SIZES = (9, 14, 7, 11, 12)  # of the shards
SHARDS = [range(sum(SIZES[:at]), sum(SIZES[: at + 1])) for at in range(len(SIZES))]
ALL = list(range(sum(SIZES)))


def ids(batches):
    return [int(number) for batch in batches for number in batch["id"]]


def without_sleeping():
    """Or datasets sleeps for 5 seconds at the end of each shuffled stream of Parquet files."""
    if config := sys.modules.get("datasets.config"):
        config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0


def ranks(make, world, size=4, **options):
    """Each rank builds its own dataset, under the variables that torchrun sets."""
    place = options if "cluster" in options else {"workers": 0} | options
    place = place | {"worker_init": without_sleeping}
    for rank in range(world):
        with (
            mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world)),
            stoker.Loader(make(), size, shard="auto", even=False, **place) as loader,
        ):
            yield loader


def epochs(make, **options):
    by_rank = [(ids(loader), ids(loader)) for loader in ranks(make, 2, **options)]
    return [first + second for first, second in zip(*by_rank, strict=True)]


def check(make, *, shuffles, expected=ALL, **options):
    first, second = epochs(make, **options)
    assert sorted(first) == sorted(second) == expected, (first, second)
    assert (first != second) == shuffles
    seen, states = [], []
    for loader in ranks(make, 2, **options):
        seen += ids(itertools.islice(loader, 2))
        states.append(json.loads(json.dumps(loader.state_dict())))
    for loader in ranks(make, 1 if "cluster" in options else 3, 3, **options):
        loader.load_state_dict(states)
        seen += ids(loader)
    assert sorted(seen) == expected, seen
    return first, second


def check_everywhere(make):
    inline = check(make, shuffles=True)
    assert check(make, shuffles=True, workers=2) == inline
    assert check(make, shuffles=True, cluster=ADDRESS) == inline


def warned(dataset, count, words):
    with pytest.warns(UserWarning, match=words):
        return stoker.split(dataset, count)


def refused(dataset, words, error=ValueError, **options):
    with pytest.raises(error, match=words):
        stoker.split(dataset, 2, **options)


def case_datasets():
    import datasets
    from datasets.distributed import split_dataset_by_node

    for at, shard in enumerate(SHARDS):
        table = datasets.Dataset.from_dict({"id": shard, "text": [f"line {number}" for number in shard]})
        table.to_parquet(HERE / f"{at}.parquet")
        table.to_json(HERE / f"{at}.jsonl")

    def stream(kind, files):
        return datasets.load_dataset(kind, data_files=f"{HERE}/{files}", split="train", streaming=True)

    parquet, lines = stream("parquet", "*.parquet"), stream("json", "*.jsonl")
    mapped = parquet.map(lambda row: {"length": len(row["text"])})

    def mixed():
        return mapped.shuffle(seed=42, buffer_size=8)

    check_everywhere(lambda: stoker.split(mixed(), 3))
    check(lambda: stoker.split(lines, 4), shuffles=False)
    check(lambda: stoker.split(mapped, 5, resume="state"), shuffles=False)
    check(lambda: stoker.split(lines.shuffle(seed=1).with_format("torch"), 5), shuffles=True)
    check(lambda: warned(mixed(), 8, "fewer shards"), shuffles=True)
    one = stream("json", "0.jsonl").shuffle(seed=1, buffer_size=4).repeat(4)
    check(lambda: warned(one, 3, "fewer shards"), shuffles=True, expected=sorted([*SHARDS[0]] * 4))
    check(lambda: warned(parquet.skip(12), 5, "skip or take"), shuffles=False, expected=ALL[12:])
    check(lambda: warned(parquet.take(40), 3, "skip or take"), shuffles=False, expected=ALL[:40])
    halves = [stream("parquet", "[01].parquet"), stream("parquet", "[234].parquet")]
    check(lambda: stoker.split(datasets.concatenate_datasets(halves), 3), shuffles=False)
    refused(parquet.shuffle().map(dict), "without a seed")
    refused(datasets.interleave_datasets(halves, [0.5, 0.5]), "without a seed")
    refused(split_dataset_by_node(parquet, 0, 2), "split twice")
    refused(table, "needs no split", TypeError)


def case_webdataset():
    import webdataset as wds

    for at, shard in enumerate(SHARDS):
        with wds.TarWriter(str(HERE / f"{at}.tar")) as tar:
            for number in shard:
                tar.write({"__key__": str(number), "cls": number, "txt": "text"})
    urls = f"{HERE}/{{0..4}}.tar"

    def fluid(buffer=0, **options):
        return wds.WebDataset(urls, **options).shuffle(buffer).decode().rename(id="cls")

    def staged(*shuffles):
        split = wds.split_by_node, wds.split_by_worker
        samples = wds.tarfile_to_samples(), *shuffles, wds.decode(), wds.rename(id="cls")
        return wds.DataPipeline(wds.SimpleShardList(urls), *shuffles, *split, *samples)

    check_everywhere(lambda: stoker.split(fluid(10, shardshuffle=100), 3))
    check(lambda: stoker.split(fluid(shardshuffle=False), 4), shuffles=False)
    check(lambda: stoker.split(fluid(shardshuffle=9, nodesplitter=wds.split_by_node), 5), shuffles=True)
    check(lambda: stoker.split(fluid(10, shardshuffle=False), 3), shuffles=True)
    check(lambda: warned(fluid(10, shardshuffle=9, detshuffle=True), 8, "fewer shards"), shuffles=True)
    check(lambda: stoker.split(staged(), 3), shuffles=False)
    check(lambda: warned(staged(wds.detshuffle(10)), 7, "fewer shards"), shuffles=True)
    refused(fluid(resampled=True), "with replacement")
    refused(fluid(shardshuffle=False).with_epoch(10), "steps=")
    refused(fluid(shardshuffle=False, nodesplitter=lambda shards: shards), "a second time")
    refused(wds.WebLoader(fluid(shardshuffle=False)), "fixed list of shards")
    refused(fluid(shardshuffle=False), "no state_dict", resume="state")


if __name__ == "__main__":
    name, ADDRESS = sys.argv[1:]
    warnings.filterwarnings("error", "dataset |stoker")
    globals()[f"case_{name}"]()
