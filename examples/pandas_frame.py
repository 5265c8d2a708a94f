"""Load rows from a pandas frame of a million rows, without ever pickling it.

The workers are forked, so they share the frame's memory and start at once, whatever its size.
"""

import argparse
import time
from typing import Any, NoReturn

import numpy as np
import pandas as pd

import stoker


class Orders:
    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame

    def __len__(self) -> int:
        return len(self.frame)

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        """Stoker passes a whole batch's indices here, which spares pandas a slow look-up for each row."""
        return self.frame.iloc[indices].to_dict("records")

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __reduce__(self) -> NoReturn:
        """A source does not need this. It makes the example fail if anything tries to pickle the frame."""
        raise TypeError("this frame must not be pickled")


def make_frame(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    customers = [f"customer-{number}" for number in rng.integers(rows, size=rows)]
    return pd.DataFrame({"order": np.arange(rows), "customer": customers, "price": rng.lognormal(size=rows)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--batch-size", type=int, default=1024)
    args = parser.parse_args()
    frame = make_frame(args.rows)

    started = time.perf_counter()
    with stoker.Loader(Orders(frame), args.batch_size, shuffle=True) as loader:
        print(f"construction: {time.perf_counter() - started:.3f} s")
        revenue = sum(batch["price"].sum() for batch in loader)
        stats = loader.stats()
    print(f"time to first batch: {stats['first_batch_seconds']:.3f} s, started by {stats['start']}")
    print(f"rows: {stats['samples']} in {time.perf_counter() - started:.1f} s")
    print(f"revenue: {revenue:.2f} from the batches, {frame['price'].sum():.2f} from the frame")


if __name__ == "__main__":
    main()
