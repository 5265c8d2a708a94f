"""stoker.Cached with torch."""

import pytest
import torch
from oracle import assert_same
from sources import Indexed

import stoker
import stoker.torch


def test_then_gets_tensors_of_its_own(load, workers):
    source = stoker.Cached(Indexed(4, lambda i: torch.full((3,), i, dtype=torch.bfloat16)), torch.Tensor.neg_)
    loader = load(source, 4, to="torch", workers=workers)
    for _ in range(3):
        (batch,) = loader
        assert batch.dtype == torch.bfloat16 and batch[:, 0].tolist() == [0, -1, -2, -3]


@pytest.mark.long
def test_a_sample_that_was_drawn_as_torch_was_imported_is_not_kept(load):
    source = stoker.Cached(Indexed(2, lambda _: __import__("torch").rand(3).numpy()))
    assert_same(list(load(source, 2, workers=1, start="spawn")), list(load(source, 2, workers=0)))


def test_the_dataloader_says_what_to_use():
    with pytest.raises(TypeError, match=r"needs stoker\.Loader"):
        stoker.torch.DataLoader(stoker.Cached([1]))
