"""Exact resuming under Lightning: `Trainer(callbacks=[Resume()])`."""

import importlib
import sys
from typing import Any

from stoker.extension import LoaderControl
from stoker.loader import Loader
from stoker.torch import state

# Lightning has two names, whose classes do not mix.
_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
_Callback: Any = importlib.import_module("pytorch_lightning" if _OLD_NAME else "lightning.pytorch").Callback

__all__ = ["Resume"]


class Resume(_Callback):  # type: ignore[misc]
    """Lightning saves a loader's state by itself. This covers the cases that it gets wrong."""

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """It reads a batch ahead where there is no length, and cuts epochs short without telling."""
        loop = trainer.fit_loop
        fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
        saved = fit_loop.get("state_dict", {}).get("combined_loader", [])
        ahead = len(getattr(loop._data_fetcher, "batches", ()))
        cut = loop.epoch_loop.batch_progress.current.ready >= trainer.num_training_batches
        loaders = loop._combined_loader.flattened if saved else []
        stateful = [
            each for each in loaders if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        ]
        for number, (each, loader) in enumerate(zip(saved, stateful, strict=True)):
            if isinstance(loader, Loader) and (cut or ahead):
                saved[number] = each | {"over": True} if cut else LoaderControl(loader).state_before_last()
            elif "torch" in each and "place" in each:
                saved[number] = state.ended(each) if cut else state.moved_back(each, ahead)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """It leaves a state from an epoch's end unloaded, so a seeded run would repeat its first shuffle."""
        loop = trainer.fit_loop
        unloaded, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
        if unloaded:
            loop._combined_loader._load_state_dicts(unloaded)
            iter(loop._data_fetcher)
