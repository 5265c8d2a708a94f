"""The sources that the workers preload."""

import os
import socket
import time

import numpy as np

import stoker

BATCH = 16


class Crops:
    """Random images, each with the name of the pod that made it."""

    def __init__(self, delay=0.0):
        self.delay = delay

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        time.sleep(self.delay)
        return stoker.rng().integers(256, size=(3, 64, 64), dtype=np.uint8), index, socket.gethostname()


def crops():
    time.sleep(3)  # a set-up that no trainer should wait for
    return Crops(delay=0.004)  # so that the workers are the limit, and always hold tasks


def broken():
    raise OSError("the bucket is not mounted")


def inline():
    os.environ.pop("STOKER_ADDRESS", None)  # or this loader would run on the cluster too
    return stoker.Loader(Crops(), BATCH, shuffle=True, workers=0)


def remote(cluster):
    return stoker.Loader(stoker.Factory("catalog:crops"), BATCH, shuffle=True, cluster=cluster)


def check(batch, expected):
    """Returns the pods that made it."""
    assert set(expected[2]) == {socket.gethostname()}
    for ours, theirs in zip(batch[:2], expected[:2], strict=True):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())
    return set(map(str, batch[2]))
