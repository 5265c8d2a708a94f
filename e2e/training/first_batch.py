"""A trainer that takes one batch, and reports how long after `connect` it came."""

import json
import logging
import time

import catalog

import stoker

logging.basicConfig(level=logging.INFO)
started = time.perf_counter()
with stoker.connect(timeout=20) as cluster, catalog.remote(cluster) as loader:
    batch = next(iter(loader))
    seconds = time.perf_counter() - started
with catalog.inline() as expected:
    pods = catalog.check(batch, next(iter(expected)))
print(json.dumps({"seconds": seconds, "pods": sorted(pods)}))
