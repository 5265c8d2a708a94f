"""Takes one batch that needs Pillow and its libjpeg, and reports how long after `connect` it came."""

import io
import json
import logging
import os
import socket
import time

import numpy as np
from PIL import Image

import stoker


class Jpegs:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        file = io.BytesIO()
        Image.fromarray(stoker.rng().integers(256, size=(64, 64, 3), dtype=np.uint8)).save(file, "JPEG")
        return np.asarray(Image.open(file)), socket.gethostname()


logging.basicConfig(level=logging.INFO)
address = os.environ.pop("STOKER_ADDRESS")  # or the inline loader would run there too
started = time.perf_counter()
with stoker.connect(address) as cluster, stoker.Loader(Jpegs(), 16, cluster=cluster) as loader:
    images, pods = next(iter(loader))
    seconds = time.perf_counter() - started
with stoker.Loader(Jpegs(), 16, workers=0) as inline:
    assert images.tobytes() == next(iter(inline))[0].tobytes()
print(json.dumps({"seconds": seconds, "pods": sorted(set(map(str, pods)))}))
