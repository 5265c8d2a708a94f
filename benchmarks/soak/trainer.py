"""One trainer of the soak: `python -m benchmarks.soak.trainer NAME SEED BEGAN CHECKPOINT [ADDRESS]`.

It takes and checks batches until SIGTERM, and resumes from its checkpoint if there is one. A pipeline's
trainer has a loader for each of its ranks, and resumes on another number of them from one rank's state.
"""

import contextlib
import dataclasses
import json
import logging
import math
import random
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import stoker
from benchmarks.soak import corpus, sources
from benchmarks.soak.audit import Audit, Place
from benchmarks.soak.cast import CORPUS, MIX, MIX_SHAPES, TRAINERS
from benchmarks.soak.mix_audit import MixAudit, MixPlace
from benchmarks.soak.reference import BATCH_SIZE, WORKLOADS

STEP_SECONDS = 0.35  # one that has fallen behind catches up, so that those who share stay together
SAVE_EVERY = 7  # batches. It shares no factor with an epoch's, so that states come from all over it
REOPEN_EVERY = 10 * SAVE_EVERY
RING_BYTES = 4 << 20

# After each step that has been checked: a loader whose state resumes it, and how far it has come.
Steps = Iterator[tuple[stoker.Loader, Place | MixPlace]]


class Trainer:
    def __init__(self, name: str, seed: int, began: float, checkpoint: Path, address: str | None) -> None:
        self._name = name
        self._role = TRAINERS[name]
        self._seed = seed
        self._began = began  # its first life, by the monotonic clock
        self._checkpoint = checkpoint
        self._address = address
        self._pace = random.Random(f"{seed} {name}")
        self.stopping = False

    def train(self) -> None:
        """From the checkpoint, for the life of one loader or set of ranks."""
        saved = json.loads(self._checkpoint.read_text()) if self._checkpoint.exists() else {}
        before = saved.get("place", {}).get("checked", 0)
        with contextlib.ExitStack() as stack:
            steps = self._steps_of_ranks if self._role.workload == MIX else self._steps_of_loader
            for loader, place in steps(stack, saved):
                checked = place.checked
                if self.stopping or checked % SAVE_EVERY == 0 or checked == before + 1:
                    self._save(loader, place)
                    if self.stopping or (self._role.reopens and checked % REOPEN_EVERY == 0):
                        return
                due = self._began + (checked + self._pace.uniform(-2, 2)) * STEP_SECONDS
                time.sleep(max(0.0, due - time.monotonic()))

    def _steps_of_loader(self, stack: contextlib.ExitStack, saved: dict[str, Any]) -> Steps:
        workload = WORKLOADS[self._role.workload]
        audit = Audit(workload, self._seed, Place(**saved.get("place", {})))
        loader = self._open(stack, saved, batch_size=BATCH_SIZE, **workload.arguments)
        for batch in _without_end(loader):
            audit.check(batch, loader.epoch)
            yield loader, audit.place

    def _steps_of_ranks(self, stack: contextlib.ExitStack, saved: dict[str, Any]) -> Steps:
        audit = MixAudit(self._seed, MixPlace(**saved.get("place", {})))
        audit.place.resumes += bool(saved)
        world, size = MIX_SHAPES[audit.place.resumes % len(MIX_SHAPES)]
        source = corpus.pipeline(self._checkpoint.parent / CORPUS)
        arguments = {"source": source, "batch_size": size, "shuffle": True, "steps": math.inf}
        ranks = [self._open(stack, saved, shard=(rank, world), **arguments) for rank in range(world)]
        for batches in zip(*ranks, strict=True):
            audit.check(list(batches), size)
            yield self._pace.choice(ranks), audit.place

    def _open(self, stack: contextlib.ExitStack, saved: dict[str, Any], **arguments: Any) -> stoker.Loader:
        cluster = None
        if self._address:
            cluster = stack.enter_context(stoker.connect(self._address, **self._role.connect))
        loader = stack.enter_context(
            stoker.Loader(
                seed=self._seed,
                cluster=cluster,
                memory=RING_BYTES,
                name=self._name,
                worker_init=sources.name_executor,
                **arguments,
                **self._role.loader,
            )
        )
        if saved:
            loader.load_state_dict(saved["loader"])
        return loader

    def _save(self, loader: stoker.Loader, place: Place | MixPlace) -> None:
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
