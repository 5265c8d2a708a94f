import pytest
from coordination import PATIENCE
from workers import TOKEN

import stoker


@pytest.fixture
def ours(closing, transport, shared_address):
    """`stoker.torch.DataLoader`, closed when the test ends."""
    from stoker.torch import DataLoader

    cluster = None
    if transport != "embedded":
        cluster = closing(stoker.connect(shared_address(transport), token=TOKEN, timeout=PATIENCE))
    return lambda *args, **options: closing(DataLoader(*args, cluster=cluster, **options))


@pytest.fixture
def compare(ours):
    """Run `torch_datasets.epochs` with Stoker's DataLoader and with torch's."""
    from torch.utils.data import DataLoader
    from torch_datasets import assert_same, epochs

    return lambda *args, **options: assert_same(
        epochs(ours, *args, **options), epochs(DataLoader, *args, **options)
    )
