"""torch's DataLoader on Stoker's workers, and what keeps it so under training frameworks.

It runs in the trainer, but `sources`, `collation`, `datapipes` and `generators` run in executors too. Of a
Loader's workings it imports only `stoker.extension`.
"""

import importlib
from typing import TYPE_CHECKING

from stoker.torch.dataloader import DataLoader
from stoker.torch.frameworks import TrainerMixin, prepare

__all__ = ["DataLoader", "TrainerMixin", "prepare"]

if not TYPE_CHECKING:  # or type checkers would take any name for an attribute

    def __getattr__(name: str) -> object:
        """It brings Lightning with it."""
        if name == "lightning":
            return importlib.import_module("stoker.torch.lightning")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
