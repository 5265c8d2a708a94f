"""Run a callback written for DALI's parallel external source, unchanged.

It takes a SampleInfo, shards and shuffles for itself, does its set-up in __setstate__, and ends the epoch
with StopIteration. Stoker runs that set-up once and forks the executors from it. With --dali, the
batches go through a DALI pipeline on the CPU.
"""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

import stoker


class ShardedCallback:
    def __init__(self, size: int, batch_size: int, shard_id: int, num_shards: int) -> None:
        self.size = size
        self.shard_offset = size // num_shards * shard_id
        self.full_iterations = size // num_shards // batch_size

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Heavy set-up goes here, so that it happens on the worker and is never pickled."""
        self.__dict__.update(state)
        self.records = np.random.default_rng(0).random((self.size, 16), dtype=np.float32)
        self.order, self.order_epoch = np.arange(self.size), -1
        print(f"set-up ran in process {os.getpid()}", flush=True)

    def __call__(self, info: stoker.SampleInfo) -> tuple[np.ndarray, np.ndarray]:
        if info.iteration >= self.full_iterations:
            raise StopIteration
        if info.epoch_idx != self.order_epoch:  # every shard draws the same order, and reads its own part
            self.order = np.random.default_rng(info.epoch_idx).permutation(self.size)
            self.order_epoch = info.epoch_idx
        index = int(self.order[self.shard_offset + info.idx_in_epoch])
        return self.records[index], np.array(index)


class ThroughDali:
    """A pipeline that normalises the records. Iterating it runs one epoch."""

    def __init__(self, loader: stoker.Loader, batch_size: int) -> None:
        from nvidia.dali import Pipeline, fn

        import stoker.dali

        with Pipeline(batch_size, num_threads=1, device_id=None) as self.pipeline:
            records, indices = stoker.dali.external_source(loader, num_outputs=2)
            self.pipeline.set_outputs(fn.normalize(records), indices)

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        try:
            while True:
                yield [output.as_array() for output in self.pipeline.run()]
        except StopIteration:
            self.pipeline.reset()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=32, help="samples in all shards together")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--shard-id", type=int, default=0)
    parser.add_argument("--num-shards", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--dali", action="store_true", help="needs nvidia-dali-cuda120, but no GPU")
    args = parser.parse_args()
    if not 0 <= args.shard_id < args.num_shards:
        parser.error("--shard-id must be from 0 to one less than --num-shards")

    callback = ShardedCallback(args.size, args.batch_size, args.shard_id, args.num_shards)
    with stoker.Loader(stoker.Callback(callback), args.batch_size) as loader:
        batches = ThroughDali(loader, args.batch_size) if args.dali else loader
        for epoch in range(args.epochs):
            print(f"epoch {epoch}: {[indices.tolist() for _records, indices in batches]}")


if __name__ == "__main__":
    main()
