"""Splits a WebDataset: by shards or, where those do not suffice, by samples before they are decoded.

Each stream gets a pipeline of its own. The dataset's splitters are left out of it, and its shuffles are
seeded, since they would follow the clock or be the same in each epoch.
"""

import functools
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

from stoker_protocol.adapting import Adapter
from stoker_protocol.passes import shuffled
from stoker_protocol.randomness import rng

# Stages, by the names that the library gives them.
_LEFT_OUT = ("split_by_node", "split_by_worker", "single_node_only", "check_empty", "non_empty")
_SHUFFLES = ("_shuffle", "detshuffle")
_OPENERS = ("StreamingOpen", "FileCache", "url_opener", "tarfile_samples", "cached_tarfile_samples")
_GROUPERS = ("group_by_keys", "tarfile_samples", "cached_tarfile_samples")
_RESAMPLERS = ("ResampledShards", "resampled_")


class WebDatasetParts(Adapter):
    """The function of its `Streams`."""

    def __init__(self, dataset: Any) -> None:
        _check(dataset)
        shard_list, *rest = dataset.pipeline
        stages = [stage for stage in rest if _name(stage) not in _LEFT_OUT]
        of_shards = list(itertools.takewhile(lambda stage: _name(stage) in _SHUFFLES, stages))
        self.name = type(dataset).__name__
        self.urls = list(shard_list.urls)
        self.shuffles = shard_list.seed is not None or any(_sizes(stage)[0] > 1 for stage in of_shards)
        self.stages = stages[len(of_shards) :]
        names = list(map(_name, self.stages))
        opener = next((at for at, name in enumerate(names) if name in _OPENERS), None)
        if opener or (opener is None and names and "split" in names[0]):
            raise ValueError(
                f"dataset passes its shards through {names[0]}, which may split them a second time. Leave "
                "that stage out, and pass shard= to the Loader"
            )

    def repeated_work(self, count: int) -> str | None:
        if count <= len(self.urls):
            return None
        return (
            f"dataset has fewer shards ({len(self.urls)}) than streams, so several streams read the same "
            "shard, and each keeps a share. Use more shards, or a smaller count"
        )

    def __call__(self, index: int, count: int) -> Any:
        library = importlib.import_module("webdataset")
        urls = shuffled(self.urls) if self.shuffles else self.urls
        groups = min(count, len(urls))
        turn, group = divmod(index, groups)
        stages = [
            library.shuffle(*_sizes(stage), seed=int(rng().integers(1 << 62)))
            if _name(stage) in _SHUFFLES
            else stage
            for stage in self.stages
        ]
        if (readers := len(range(group, count, groups))) > 1:
            stages.insert(_where_samples_begin(stages), functools.partial(_share, turn, readers))
        return library.DataPipeline(library.SimpleShardList(urls[group::groups]), *stages)


def _check(dataset: Any) -> None:
    names = list(map(_name, dataset.pipeline))
    if any(name in _RESAMPLERS for name in names):
        raise ValueError(
            "dataset draws its shards with replacement, so it cannot give each sample once. Use "
            "shardshuffle= in place of resampling, and steps= in the Loader for epochs of a fixed length"
        )
    if dataset.repetitions != 1 or "islice" in names:
        raise ValueError(
            "dataset uses with_epoch, repeat or slice, which would apply to each stream. Leave that out, and "
            "pass steps= to the Loader"
        )
    if names[:1] != ["SimpleShardList"]:
        raise ValueError(
            f"dataset must begin with a fixed list of shards, not with {names[0] if names else 'nothing'}. "
            "Pass a WebDataset of URLs, or a DataPipeline that begins with a SimpleShardList"
        )


def _name(stage: Any) -> str:
    inner = stage.func if isinstance(stage, functools.partial) else getattr(stage, "f", stage)
    return str(getattr(inner, "__name__", type(inner).__name__))


def _sizes(shuffle: Any) -> tuple[int, int]:
    """Of its buffer: when full, and before the first sample leaves."""
    if _name(shuffle) == "detshuffle":
        return shuffle.bufsize, shuffle.initial
    keywords = shuffle.keywords if isinstance(shuffle, functools.partial) else getattr(shuffle, "kw", {})
    given = dict(zip(("bufsize", "initial"), getattr(shuffle, "args", ()), strict=False)) | keywords
    return given.get("bufsize", 1000), given.get("initial", 100)


def _where_samples_begin(stages: list[Any]) -> int:
    """Where the user's own stage makes them, it is the last place at which all streams have one order."""
    for at, name in enumerate(map(_name, stages)):
        if name in _GROUPERS or name in _SHUFFLES:
            return at + (name in _GROUPERS)
    return len(stages)


def _share(turn: int, readers: int, samples: Iterator[Any]) -> Iterator[Any]:
    return itertools.islice(samples, turn, None, readers)
