"""`bucket`: groups a window's samples into batches of like size. Which sample goes where is frozen."""

import numbers
from collections import Counter
from typing import Any

from stoker_protocol.arguments import show
from stoker_protocol.steps.calls import BadStep, detached
from stoker_protocol.steps.description import BucketStep

_MOST_CHANNELS, _MOST_FEATURES = 8, 8192


class Bucketer:
    """For one window. It adds to `counts`."""

    def __init__(self, step: BucketStep, counts: "Counter[str]") -> None:
        self._step = step
        self._counts = counts
        self._samples: list[tuple[Any, int, Any]] = []  # each with its size and its record

    def add(self, record: int, sample: Any) -> None:
        if self._step.fn is len and (what := _misleading(sample)):
            raise BadStep(f"is {what}: give bucket a size function")
        size: Any = self._step.fn(sample)
        size = size.item() if getattr(size, "ndim", None) == 0 else size
        if not isinstance(size, numbers.Real) or not float(size) >= 0:
            raise BadStep(f"has the size {show(size)}, and bucket needs a number of at least 0")
        if size > self._step.budget:  # type: ignore[operator]
            raise BadStep(
                f"has the size {size}, over bucket's budget of {self._step.budget}: filter it out, or cut it"
            )
        self._samples.append((size if isinstance(size, int) else float(size), record, detached(sample)))

    def finish(self) -> list[tuple[int, list[Any]]]:
        """Each batch with its first record. The largest go first, so that the one short batch has the
        smallest."""
        samples = self._samples
        by_size = sorted(range(len(samples)), key=lambda number: -samples[number][0])
        batches: list[list[int]] = []
        for number in by_size:
            if not batches or (len(batches[-1]) + 1) * samples[batches[-1][0]][0] > self._step.budget:
                batches.append([])
            batches[-1].append(number)
        filled = sum([size for size, _, _ in samples])
        padded = sum([len(batch) * samples[batch[0]][0] for batch in batches])
        self._counts.update(tokens=filled, padding=padded - filled)
        return [
            (samples[batch[0]][1], [samples[each][2] for each in batch])
            for batch in sorted(map(sorted, batches))
        ]


def _misleading(sample: Any) -> str | None:
    """What it is, if its len() cannot be what its padding depends on."""
    if hasattr(sample, "keys"):
        return "a mapping, whose len() counts its fields"
    if isinstance(sample, tuple) and any(getattr(each, "ndim", 0) or type(each) is list for each in sample):
        return "a tuple, whose len() counts its fields"
    shape: tuple[int, ...] = getattr(sample, "shape", ())
    if len(shape) == 2 and shape[0] <= _MOST_CHANNELS and shape[1] > _MOST_FEATURES:
        return f"an array of shape {tuple(shape)}, whose len() counts its channels"
    return None
