"""The warnings that torch's own iterators give."""

import warnings
from typing import Any

_STACK_LEVEL = 4


def at_start(loader: Any, *, can_pin: bool) -> None:
    if loader.num_workers:
        loader.check_worker_number_rationality()
    elif loader.timeout:
        warnings.warn(
            "timeout needs workers: with num_workers=0 it cannot end a slow sample", stacklevel=_STACK_LEVEL
        )
    if loader.pin_memory and loader.pin_memory_device:
        text = "pin_memory_device is deprecated, and ignored: memory is pinned for the current accelerator"
        warnings.warn(text, stacklevel=_STACK_LEVEL)
    if loader.pin_memory and not can_pin:
        text = "'pin_memory' argument is set as true but no accelerator is found, so nothing is pinned"
        warnings.warn(text, stacklevel=_STACK_LEVEL)


def on_length(loader: Any, stated: int, given: int) -> None:
    advice = (
        ". Does each worker read all of it? get_worker_info() tells them apart" if loader.num_workers else ""
    )
    warnings.warn(
        f"Length of IterableDataset {loader.dataset} was reported to be {stated} by len(), but {given} "
        f"samples have been fetched{advice}",
        stacklevel=_STACK_LEVEL - 1,
    )
