"""The source that `stoker connect` fetches from each worker. Both sides have it, so nothing is shipped."""

import numpy as np

from stoker_protocol.arrays import Array


class Pattern:
    def __len__(self) -> int:
        return 1 << 40

    def __getitem__(self, index: int) -> Array:
        return np.broadcast_to(np.arange(index, index + 512, dtype=np.int64), (64, 512))
