"""A trainer that compares each batch with an inline run's, and reports on every 20."""

import json
import logging
import time

import catalog

import stoker

logging.basicConfig(level=logging.INFO)
with stoker.connect() as cluster, catalog.remote(cluster) as loader, catalog.inline() as inline:
    batches, expected = iter(loader), iter(inline)
    while True:
        stall, pods = 0.0, set()
        for _ in range(20):
            asked = time.perf_counter()
            batch = next(batches)
            stall = max(stall, time.perf_counter() - asked)
            pods |= catalog.check(batch, next(expected))
        print(json.dumps({"stall": stall, "pods": sorted(pods)}), flush=True)
