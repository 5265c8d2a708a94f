"""Run a callback written for DALI's parallel external source, unchanged.

It takes a SampleInfo, shards and shuffles for itself, does its set-up in __setstate__, and ends the epoch
with StopIteration. Stoker runs that set-up once and forks the executors from it.
"""

import argparse
import os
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

    def __call__(self, info: stoker.SampleInfo) -> tuple[np.ndarray, int]:
        if info.iteration >= self.full_iterations:
            raise StopIteration
        if info.epoch_idx != self.order_epoch:  # every shard draws the same order, and reads its own part
            self.order = np.random.default_rng(info.epoch_idx).permutation(self.size)
            self.order_epoch = info.epoch_idx
        index = int(self.order[self.shard_offset + info.idx_in_epoch])
        return self.records[index], index


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=32, help="samples in all shards together")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--shard-id", type=int, default=0)
    parser.add_argument("--num-shards", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    if not 0 <= args.shard_id < args.num_shards:
        parser.error("--shard-id must be from 0 to one less than --num-shards")

    callback = ShardedCallback(args.size, args.batch_size, args.shard_id, args.num_shards)
    with stoker.Loader(stoker.Callback(callback), args.batch_size) as loader:
        for epoch in range(args.epochs):
            print(f"epoch {epoch}: {[indices.tolist() for _records, indices in loader]}")


if __name__ == "__main__":
    main()
