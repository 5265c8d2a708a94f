"""The source that real workers run. They import this module, so it imports little."""

import time

import numpy as np

ROW_BYTES = 3 * 224 * 224


class Scripted:
    """Samples of an image's size, which sleep for each of `seconds` in rotation."""

    def __init__(self, name: str, seconds: list[float]) -> None:
        self.name = name
        self.seconds = seconds

    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int) -> np.ndarray:
        time.sleep(self.seconds[index % len(self.seconds)])
        return np.zeros(ROW_BYTES, np.uint8)
