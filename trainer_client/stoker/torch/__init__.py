"""torch's DataLoader on Stoker's workers, and what keeps it so under training frameworks."""

from stoker.torch.dataloader import DataLoader
from stoker.torch.frameworks import TrainerMixin, prepare

__all__ = ["DataLoader", "TrainerMixin", "prepare"]
