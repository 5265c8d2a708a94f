"""One trainer of the soak: `python -m benchmarks.soak.trainer NAME SEED BEGAN CHECKPOINT [ADDRESS]`.

It takes and checks batches until SIGTERM, and resumes from its checkpoint if there is one.
"""

import contextlib
import dataclasses
import json
import logging
import random
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import stoker
from benchmarks.soak import sources
from benchmarks.soak.audit import Audit, Place
from benchmarks.soak.cast import TRAINERS
from benchmarks.soak.reference import BATCH_SIZE, WORKLOADS

STEP_SECONDS = 0.35  # one that has fallen behind catches up, so that those who share stay together
SAVE_EVERY = 7  # batches. It shares no factor with an epoch's, so that states come from all over it
REOPEN_EVERY = 10 * SAVE_EVERY
RING_BYTES = 4 << 20


class Trainer:
    def __init__(self, name: str, seed: int, began: float, checkpoint: Path, address: str | None) -> None:
        self._name = name
        self._role = TRAINERS[name]
        self._workload = WORKLOADS[self._role.workload]
        self._seed = seed
        self._began = began  # its first life, by the monotonic clock
        self._checkpoint = checkpoint
        self._address = address
        self._pace = random.Random(f"{seed} {name}")
        self.stopping = False

    def train(self) -> None:
        """From the checkpoint, for the life of one loader."""
        saved = json.loads(self._checkpoint.read_text()) if self._checkpoint.exists() else {}
        audit = Audit(self._workload, self._seed, Place(**saved.get("place", {})))
        before = audit.place.checked
        with self._open() as loader:
            if saved:
                loader.load_state_dict(saved["loader"])
            for batch in _without_end(loader):
                audit.check(batch, loader.epoch)
                checked = audit.place.checked
                if self.stopping or checked % SAVE_EVERY == 0 or checked == before + 1:
                    self._save(loader, audit.place)
                    if self.stopping or (self._role.reopens and checked % REOPEN_EVERY == 0):
                        return
                due = self._began + (checked + self._pace.uniform(-2, 2)) * STEP_SECONDS
                time.sleep(max(0.0, due - time.monotonic()))

    @contextlib.contextmanager
    def _open(self) -> Iterator[stoker.Loader]:
        with contextlib.ExitStack() as stack:
            cluster = None
            if self._address:
                cluster = stack.enter_context(stoker.connect(self._address, **self._role.connect))
            yield stack.enter_context(
                stoker.Loader(
                    batch_size=BATCH_SIZE,
                    seed=self._seed,
                    cluster=cluster,
                    memory=RING_BYTES,
                    name=self._name,
                    worker_init=sources.name_executor,
                    **self._workload.arguments,
                    **self._role.loader,
                )
            )

    def _save(self, loader: stoker.Loader, place: Place) -> None:
        checkpoint = {
            "loader": loader.state_dict(),
            "place": dataclasses.asdict(place),
            "stats": loader.stats(),
        }
        draft = self._checkpoint.with_suffix(".draft")
        draft.write_text(json.dumps(checkpoint))
        draft.replace(self._checkpoint)


def _without_end(loader: stoker.Loader) -> Iterator[Any]:
    while True:
        yield from loader


def main(name: str, seed: str, began: str, checkpoint: str, address: str | None = None) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    trainer = Trainer(name, int(seed), float(began), Path(checkpoint), address)
    signal.signal(signal.SIGTERM, lambda *_: setattr(trainer, "stopping", True))
    while not trainer.stopping:
        trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
