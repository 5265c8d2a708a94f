"""The errors that users catch."""

from typing import Any


class StokerError(Exception):
    """The base of all of Stoker's errors."""


class SourceError(StokerError):
    """The source could not be shipped or set up."""

    def __init__(self, message: str, remote_traceback: str = "") -> None:
        super().__init__(message)
        self.remote_traceback = remote_traceback


class SampleError(StokerError):
    """The callback raised, crashed or timed out on sample `index`, or returned something unusable.

    `index` is the key, a Callback's `idx_in_epoch` or `iteration`, or the item's number in a stream.
    """

    def __init__(self, message: str, index: Any = None, remote_traceback: str = "") -> None:
        super().__init__(message)
        self.index = index
        self.remote_traceback = remote_traceback


class StateError(StokerError, ValueError):
    """A saved state does not fit this loader."""


class DeviceError(StokerError, ValueError):
    """The device or framework that was asked for is not there."""


class ClusterError(StokerError):
    """A cluster is unreachable, refused the connection, or does not match the trainer."""


class AuthError(ClusterError):
    """A cluster did not accept the token."""
