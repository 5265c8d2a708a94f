"""Stoker keeps GPUs fed: it runs your data callbacks on CPU workers, and hands you batches in order."""

import importlib
from typing import TYPE_CHECKING

from stoker.cluster import Cluster, JobInfo, WorkerInfo, connect
from stoker.loader import Loader
from stoker_protocol.collate import Masked, Padded
from stoker_protocol.collations import Pad, Stack
from stoker_protocol.errors import (
    AuthError,
    ClusterError,
    DeviceError,
    SampleError,
    SourceError,
    StateError,
    StokerError,
)
from stoker_protocol.passes import shuffled
from stoker_protocol.pipeline import Pipeline, mix, read
from stoker_protocol.randomness import rng
from stoker_protocol.sources import BatchInfo, Cached, Callback, Factory, Map, SampleInfo, Streams
from stoker_protocol.splitting import split
from stoker_protocol.version import RELEASE

if TYPE_CHECKING:
    from stoker.profiling import profile

__version__ = RELEASE

__all__ = [
    "AuthError",
    "BatchInfo",
    "Cached",
    "Callback",
    "Cluster",
    "ClusterError",
    "DeviceError",
    "Factory",
    "JobInfo",
    "Loader",
    "Map",
    "Masked",
    "Pad",
    "Padded",
    "Pipeline",
    "SampleError",
    "SampleInfo",
    "SourceError",
    "Stack",
    "StateError",
    "StokerError",
    "Streams",
    "WorkerInfo",
    "connect",
    "mix",
    "profile",
    "read",
    "rng",
    "shuffled",
    "split",
]

# Tracebacks should show the names that users catch.
for _error in (StokerError, SourceError, SampleError, StateError, DeviceError, ClusterError, AuthError):
    _error.__module__ = __name__


if not TYPE_CHECKING:  # or type checkers would take any name for an attribute

    def __getattr__(name: str) -> object:
        """These take long to import, or bring a framework with them."""
        if name == "profile":
            return importlib.import_module("stoker.profiling").profile
        if name in ("dali", "metrics", "torch"):
            return importlib.import_module(f"stoker.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
