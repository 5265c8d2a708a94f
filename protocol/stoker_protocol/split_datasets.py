"""Splits a Hugging Face `IterableDataset`: by shards or, where those do not suffice, by samples."""

import importlib
from collections.abc import Iterator
from typing import Any

from stoker_protocol.adapting import Adapter
from stoker_protocol.passes import current_lap, shuffled

# Applied to each shard, these would select other samples than they do of the whole.
_COUNTING = ("SkipExamplesIterable", "TakeExamplesIterable")


class DatasetParts(Adapter):
    """The function of its `Streams`."""

    def __init__(self, dataset: Any) -> None:
        if dataset._distributed:
            raise ValueError(
                "dataset has been through split_dataset_by_node, and would be split twice. Leave that call "
                "out, and pass shard= to the Loader"
            )
        steps = list(_steps(dataset._ex_iterable))
        generators = [step.generator for step in steps if hasattr(step, "generator")]
        if any(map(_is_unseeded, generators)):
            raise ValueError(
                "dataset is shuffled or interleaved without a seed, so each rank and each run would split it "
                "differently. Pass the same seed= on every rank"
            )
        self.name = type(dataset).__name__
        self.dataset = dataset
        self.shuffles = bool(generators)
        self.counts = any(type(step).__name__ in _COUNTING for step in steps)
        self.shards = 1 if self.counts else max(1, dataset.num_shards)

    def originals(self) -> list[Any]:
        return [self.dataset]

    def repeated_work(self, count: int) -> str | None:
        if count <= self.shards:
            return None
        cause = "uses skip or take" if self.counts else f"has fewer shards ({self.shards}) than streams"
        cure = "Select by files" if self.counts else "Use more files, dataset.reshard()"
        return (
            f"dataset {cause}, so several streams read and map the same samples, and each keeps a share. "
            f"That repeats work, and is exact only if no filter draws at random. {cure}, or a smaller count"
        )

    def __call__(self, index: int, count: int) -> Any:
        if self.shuffles:
            index = shuffled(range(count))[index]
        groups = min(count, self.shards)
        turn, group = divmod(index, groups)
        readers = len(range(group, count, groups))
        part = self.dataset.shard(groups, group, contiguous=False)
        if readers > 1:
            by_node = importlib.import_module("datasets.distributed").split_dataset_by_node
            part = by_node(part, turn, readers, **({"strategy": "examples"} if part.num_shards > 1 else {}))
        if self.shuffles:
            # In any epoch but 0 it copies all its generators as it starts, while they are alike in all
            # streams.
            part.set_epoch(current_lap() + 1)
        return part


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for inner in [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ()):
        yield from _steps(inner)


def _is_unseeded(generator: Any) -> bool:
    """NumPy then takes 128 bits from the system."""
    entropy = getattr(getattr(generator.bit_generator, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy >= 1 << 64
