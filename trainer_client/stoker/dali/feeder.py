"""The callback that DALI calls for each batch. It keeps the loader's epochs in step with the pipeline's."""

import contextlib
import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

from stoker.dali.outputs import Outputs, Unfit
from stoker.extension import LoaderControl
from stoker.loader import Loader
from stoker.logs import log
from stoker_protocol import collations
from stoker_protocol.arguments import show
from stoker_protocol.errors import StokerError
from stoker_protocol.messages.tasks import Kind


class Feeder:
    """`depth` is the most batches that the pipeline can have taken and not yet given out."""

    def __init__(self, loader: Loader, outputs: Outputs, cycle: str, depth: int) -> None:
        self._loader = loader
        self._name = loader.stats()["name"]
        self._outputs = outputs
        self._cycle = cycle
        self._batches: Iterator[Any] | None = None
        self._dali_epoch: int | None = None
        self._taken = 0  # from the loader by anyone, if nobody else has iterated it since we began
        self._states: deque[dict[str, Any]] = deque(maxlen=depth + 1)  # from before each recent batch

    def __repr__(self) -> str:
        return repr(self._loader)  # DALI's warnings quote their source

    def __call__(self, info: Any) -> Any:
        if self._dali_epoch is None:
            self._start(info.epoch_idx, info.iteration)
        elif self._cycle == "raise" and (self._batches is None or info.epoch_idx != self._dali_epoch):
            self._begin()  # also when another source has ended the pipeline's epoch early
        self._dali_epoch = info.epoch_idx
        state = self._loader.state_dict()
        batch = self._next()
        try:
            fed = self._outputs.of(batch, self._collate())
        except Unfit as error:
            raise StokerError(
                f"loader {show(self._name)} gave a batch that DALI cannot take: {error}"
            ) from None
        self._states.append(state)
        return fed

    def state_dict(self, queued: int, stopped: bool) -> dict[str, Any]:
        """The state from before the last `queued` batches. With `stopped`, DALI has met an epoch's end."""
        # DALI drops the batch of a step at which another source ends.
        unseen = queued + (stopped and self._batches is not None)
        return self._states[-unseen] if unseen else self._loader.state_dict()

    def _start(self, epoch: int, iteration: int) -> None:
        """DALI asks for another batch than the first only when it is restored from its own checkpoint."""
        loader = self._loader
        if loader.state_dict()["step"]:
            epoch = iteration = 0  # the loader has been restored as well, and knows better
        if epoch and not loader.epoch:
            loader.set_epoch(epoch)
        self._begin()
        if iteration:
            advice = "Loading a state from stoker.dali.state_dict spares that"
            log(logging.WARNING, self._name, f"skipping {iteration} batches, to DALI's checkpoint. {advice}")
        # DALI's count includes a run that raised StopIteration, so it may lie past the end.
        with contextlib.suppress(StopIteration):
            for _ in range(iteration):
                self._next()

    def _begin(self) -> None:
        self._batches = iter(self._loader)
        self._taken = self._loader.stats()["batches"]

    def _next(self) -> Any:
        try:
            return self._next_of_epoch()
        except StopIteration:
            if self._cycle != "quiet":
                raise
        self._begin()
        return self._next_of_epoch()

    def _next_of_epoch(self) -> Any:
        if self._batches is None:
            raise StopIteration
        try:
            batch = next(self._batches)
        except StopIteration:
            self._batches = None
            if self._loader.stats()["batches"] != self._taken:
                raise StokerError(
                    f"loader {show(self._name)} was iterated elsewhere during the pipeline's epoch. "
                    "Give each external_source a loader of its own, and take several outputs from one with "
                    "num_outputs"
                ) from None
            raise
        self._taken += 1
        return batch

    def _collate(self) -> str | None:
        """The built-in collate that makes the batches, if one does."""
        control = LoaderControl(self._loader)
        options, info = control.options, control.source_info()
        whole = info.kind is Kind.CALLBACK and info.whole
        if isinstance(pad := options.collate, collations.Pad) and (pad.side == "left" or pad.mask):
            raise Unfit("DALI gets each sample without its padding, so leave out Pad's side and mask")
        return None if whole or options.batch_size is None else collations.name_of(options.collate)
