"""An endless run on a cluster, each batch of which is compared with an inline run."""

import contextlib

import numpy as np
from coordination import wait_until
from oracle import assert_same
from sources import Indexed, traced

import stoker

DELAY = 0.004  # seconds a sample, so that the workers are the bottleneck and always hold tasks


def columns(samples):
    return tuple(map(np.stack, zip(*samples, strict=True)))


KINDS = {
    "indexed": lambda delay: {"source": Indexed(10**6, traced, delay), "shuffle": True},
    "collate": lambda delay: {"source": Indexed(10**6, traced, delay), "collate": columns},
}


class Audit(contextlib.ExitStack):
    def __init__(self, cluster, kind="indexed", prefetch=12, **options):
        super().__init__()
        self.loader = self.enter_context(
            stoker.Loader(batch_size=4, cluster=cluster, prefetch=prefetch, **KINDS[kind](DELAY), **options)
        )
        self._batches = iter(self.loader)
        self._expected = iter(self.enter_context(stoker.Loader(batch_size=4, workers=0, **KINDS[kind](0))))

    def take(self, count=1):
        """Check `count` batches, and return the labels of the workers that made them."""
        labels = set()
        for _ in range(count):
            rows, made_by = next(self._batches)
            assert_same(rows, next(self._expected)[0])
            labels.update(made_by.tolist())
        return labels

    def until_served_by(self, *workers):
        missing = {worker.label for worker in workers}

        def served():
            missing.difference_update(self.take(4))
            return not missing

        wait_until(served, f"batches from each of the workers {sorted(missing)}")

    def until_served_only_by(self, *workers):
        """Go on past everything that other workers had made, or been asked for."""
        labels = {worker.label for worker in workers}
        wait_until(
            lambda: self.take(self.loader.stats()["prefetch"] + 8) <= labels, "batches from the others alone"
        )
