"""The samplers inside a DataLoader, as far as its state needs them."""

from typing import Any

from torch.utils.data import DataLoader

from stoker.torch import generators

_MAX_NESTING = 8


def own_generators(loader: DataLoader) -> dict[str, generators.Generator]:
    """The loader's and its samplers'. Saved states hold these names."""
    owners = {"loader": loader} | {f"sampler {depth}": each for depth, each in enumerate(_nested(loader))}
    return generators.held_by(owners)


def epoch_of(loader: DataLoader) -> int | None:
    epochs = (getattr(each, "epoch", None) for each in _nested(loader) if hasattr(each, "set_epoch"))
    return next((epoch for epoch in epochs if type(epoch) is int), None)


def set_epoch(loader: DataLoader, epoch: int) -> None:
    for sampler in _nested(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def _nested(loader: DataLoader) -> list[Any]:
    """From the outermost in."""
    found = [loader._index_sampler]
    for sampler in found:
        for name in ("batch_sampler", "sampler") if len(found) < _MAX_NESTING else ():
            found += [inner] if (inner := getattr(sampler, name, None)) is not None else []
    return found
