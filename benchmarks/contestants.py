"""The loaders under test behind one signature, each at its default settings."""

import contextlib
import importlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

STOKER, DATALOADER, CEILING = "Stoker", "DataLoader", "ceiling"
DROP_IN = "drop-in"
WORKERS = 2

Opener = Callable[..., AbstractContextManager[Iterable[Any]]]


def open_stoker(
    source: Any,
    batch_size: int,
    *,
    workers: int = WORKERS,
    shuffle: bool = False,
    spawn: bool = False,
    device: str | None = None,
) -> AbstractContextManager[Iterable[Any]]:
    import stoker

    options = {"start": "spawn", "key": type(source).__name__} if spawn else {}
    options |= {"to": "torch", "device": device} if device else {}
    return stoker.Loader(source, batch_size, workers=workers, shuffle=shuffle, **options)


def open_dataloader(
    source: Any,
    batch_size: int,
    *,
    workers: int = WORKERS,
    shuffle: bool = False,
    spawn: bool = False,
    device: str | None = None,
) -> AbstractContextManager[Iterable[Any]]:
    from torch.utils.data import DataLoader

    options = {"multiprocessing_context": "spawn" if spawn else "fork", "pin_memory": device == "cuda"}
    return contextlib.nullcontext(DataLoader(source, batch_size, shuffle, num_workers=workers, **options))


def open_drop_in(source: Any, batch_size: int) -> AbstractContextManager[Iterable[Any]]:
    from stoker.torch import DataLoader

    return DataLoader(source, batch_size, num_workers=WORKERS)


LOADERS: dict[str, tuple[str, Opener]] = {
    STOKER: ("stoker", open_stoker),
    DROP_IN: ("stoker.torch", open_drop_in),
    DATALOADER: ("torch.utils.data", open_dataloader),
}


def prepare(contestant: str) -> Opener:
    """Do the contestant's imports before any clock starts, and return the function that opens its loader."""
    module, opener = LOADERS[contestant]
    importlib.import_module("torch")  # a real trainer has it, and it makes forking and seeding dearer
    importlib.import_module(module)
    return opener
