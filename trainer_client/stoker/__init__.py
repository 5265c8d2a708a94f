"""Stoker keeps GPUs fed: it runs your data callbacks on CPU workers, and hands you batches in order."""

from stoker.cluster import Cluster, JobInfo, WorkerInfo, connect
from stoker.loader import Loader
from stoker_protocol.collate import Padded
from stoker_protocol.errors import AuthError, ClusterError, SampleError, SourceError, StateError, StokerError
from stoker_protocol.randomness import rng
from stoker_protocol.sources import BatchInfo, Callback, Factory, Map, SampleInfo, Streams
from stoker_protocol.wire import RELEASE

__version__ = RELEASE

__all__ = [
    "AuthError",
    "BatchInfo",
    "Callback",
    "Cluster",
    "ClusterError",
    "Factory",
    "JobInfo",
    "Loader",
    "Map",
    "Padded",
    "SampleError",
    "SampleInfo",
    "SourceError",
    "StateError",
    "StokerError",
    "Streams",
    "WorkerInfo",
    "connect",
    "rng",
]

# Tracebacks should show the names that users catch.
for _error in (StokerError, SourceError, SampleError, StateError, ClusterError, AuthError):
    _error.__module__ = __name__
