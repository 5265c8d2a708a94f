"""torch's DataLoader on Stoker's workers, and what keeps it so under training frameworks.

It runs in the trainer, but `sources`, `collation`, `datapipes` and `generators` run in executors too. Of a
Loader's workings it imports only `stoker.extension`.
"""

from stoker.torch.dataloader import DataLoader
from stoker.torch.frameworks import TrainerMixin, prepare

__all__ = ["DataLoader", "TrainerMixin", "prepare"]
