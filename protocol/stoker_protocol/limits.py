"""Limits on what users may ask for. Each lies above real use, and is listed in docs/reference.md."""

MAX_BATCH_BYTES = 64 << 30
MAX_BATCH_SIZE = 1 << 24
MAX_DEPTH = 32
MAX_LEAVES = 100_000
MAX_STREAMS = 1 << 16
MAX_WORKERS = 1024
MAX_RETRIES = 100
MIN_PRIORITY, MAX_PRIORITY = 0.01, 100
