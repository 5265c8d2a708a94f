"""Keeps a DataLoader Stoker's, and its state right, under Accelerate, Fabric and the Hugging Face Trainer.

None of them is imported here. Accelerate shards by wrapping a stock DataLoader in one of its own, so that is
left to it, and the stock one is then exchanged.
"""

import inspect
import weakref
from typing import Any

from torch.utils import data

from stoker.cluster import Cluster
from stoker.torch import state
from stoker.torch.dataloader import DataLoader
from stoker_protocol.arguments import show
from stoker_protocol.determinism.seeds import derive

_BATCHING = ("batch_size", "sampler", "drop_last")


def prepare(framework: Any, loader: DataLoader[Any], **options: Any) -> Any:
    """In place of `accelerator.prepare(loader)` or `fabric.setup_dataloaders(loader)`, which get `options`.

    What it returns runs on Stoker's workers, and has `state_dict` and `load_state_dict`.
    """
    if not isinstance(loader, DataLoader) or hasattr(loader, "base_dataloader"):
        raise TypeError(
            f"loader must be a stoker.torch.DataLoader that is not yet prepared, not {show(loader)}"
        )
    if hasattr(framework, "setup_dataloaders"):
        return _for_fabric(framework.setup_dataloaders(loader, **options))
    if not hasattr(framework, "prepare_data_loader"):
        raise TypeError(f"framework must be an Accelerator or a Fabric, not {show(framework)}")
    loader._is_accelerate_prepared = False  # so that it does not warn
    try:
        prepared = framework.prepare_data_loader(loader, **options)
        return _exchange(prepared, loader._loaders.cluster, loader._loaders.device, loader._loaders.key)
    finally:
        del loader._is_accelerate_prepared


class TrainerMixin:
    """For the Hugging Face Trainer: `class MyTrainer(stoker.torch.TrainerMixin, transformers.Trainer)`."""

    stoker_cluster: Cluster | str | None = None
    stoker_key: str | None = None  # a DataLoader's `key`, for the Trainer's own datasets
    args: Any

    def get_train_dataloader(self) -> Any:
        return self._for_training(super().get_train_dataloader())  # type: ignore[misc]

    def _for_training(self, stock: Any) -> Any:
        prepared = self._on_stoker(stock, "train")
        seed, wrapper = derive("trainer", self.args.seed % 2**64) >> 1, _weak(prepared)

        def seed_and_age() -> tuple[int, int]:
            """On resuming, the Trainer restores the global generators only after the first batch."""
            epoch = wrapper.iteration
            return (seed, epoch) if wrapper.persistent_workers else (derive("epoch", seed, epoch) >> 1, 0)

        prepared.base_dataloader._bookmark.seed_and_age = seed_and_age
        return prepared

    def get_eval_dataloader(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        stock = super().get_eval_dataloader(eval_dataset, *args, **kwargs)  # type: ignore[misc]
        is_own = eval_dataset is None or isinstance(eval_dataset, str)
        return self._on_stoker(stock, f"eval {eval_dataset or ''}" if is_own else None)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_stoker(super().get_test_dataloader(*args, **kwargs))  # type: ignore[misc]

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Accelerate's own way would number a sampler's batches from 0, and so change their seeds."""
        if isinstance(dataloader.dataset, data.IterableDataset):
            return self._for_training(super().get_resumed_dataloader(dataloader, num_batches))  # type: ignore[misc]
        dataloader.base_dataloader._bookmark.skip = num_batches * _batches_a_step(dataloader)
        return dataloader

    def _on_stoker(self, prepared: Any, split: str | None = None) -> Any:
        done = isinstance(prepared.base_dataloader, DataLoader)  # the Trainer keeps some for later
        if done:
            return prepared
        # The Trainer lists these from a set, whose order differs from run to run. So would the job.
        collator = prepared.base_dataloader.collate_fn
        if type(collator).__name__ == "RemoveColumnsCollator":
            collator.signature_columns = sorted(collator.signature_columns)
        key = f"{self.stoker_key} {split}" if split and self.stoker_key is not None else None
        return _exchange(prepared, self.stoker_cluster, None, key)


def _for_fabric(wrapper: Any) -> Any:
    loader, counter = wrapper._dataloader, _weak(wrapper)
    # Fabric gives that count to set_epoch.
    loader._bookmark.on_load = lambda epoch: setattr(counter, "_num_iter_calls", epoch)
    wrapper.state_dict, wrapper.load_state_dict = loader.state_dict, loader.load_state_dict
    wrapper.stats, wrapper.close = loader.stats, loader.close
    return wrapper


def _exchange(prepared: Any, cluster: Cluster | str | None, device: Any, key: str | None) -> Any:
    stock, wrapper = prepared.base_dataloader, _weak(prepared)
    names = inspect.signature(data.DataLoader).parameters.keys() - {"shuffle"}
    given = {name: getattr(stock, name) for name in names}
    if isinstance(stock.dataset, data.IterableDataset):
        del given["sampler"], given["batch_sampler"]
    elif stock.batch_sampler is not None:
        given = {name: value for name, value in given.items() if name not in _BATCHING}
    if device is None and getattr(vars(prepared).get("device"), "type", None) == "cuda":
        device = prepared.device  # a step ahead, which leaves Accelerate nothing to copy
    if _batches_a_step(prepared) > 1:
        given["in_order"] = True  # or its state could not be moved back
    loader = prepared.base_dataloader = DataLoader(**given, cluster=cluster, device=device, key=key)

    def adjust_state_dict_for_prefetch() -> None:
        """A dispatcher notes the state before it reads the last process's batch for the next step."""
        ahead = 0 if wrapper.end_of_dataloader else _batches_a_step(wrapper) - 1
        wrapper.dl_state_dict = state.moved_back(wrapper.dl_state_dict, ahead)

    def on_load(epoch: int) -> None:
        wrapper.dl_state_dict, wrapper.iteration = wrapper.base_dataloader.state_dict(), epoch

    prepared.adjust_state_dict_for_prefetch = adjust_state_dict_for_prefetch
    loader._bookmark.on_load = on_load
    prepared.dl_state_dict = loader.state_dict()
    prepared._is_accelerate_prepared = True
    return prepared


def _weak(wrapper: Any) -> Any:
    """A cycle would keep the workers until the next collection."""
    return weakref.proxy(wrapper)


def _batches_a_step(prepared: Any) -> int:
    """A dispatcher reads every process's batch on the first."""
    dispatches = "slice_fn" in vars(prepared)
    return int(prepared.state.num_processes) if dispatches and not prepared.split_batches else 1
