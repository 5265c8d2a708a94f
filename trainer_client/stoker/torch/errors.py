"""Under torch, a dataset's exception comes out with its own type. Here it has that type and Stoker's."""

import functools
from typing import Any

from stoker_protocol.errors import SampleError, SourceError


def as_torch_raises(error: SampleError | SourceError) -> Exception:
    cause = error.__cause__
    usable = isinstance(cause, Exception) and not isinstance(cause, StopIteration)
    try:
        classes: list[Any] = [type(error), type(cause) if usable else RuntimeError]
        cls = _both(*classes)
        made: Exception = cls.__new__(cls)
    except TypeError:
        return error
    vars(made).update(getattr(cause, "__dict__", {}) | vars(error))
    if isinstance(made, OSError) and isinstance(cause, OSError):
        made.errno, made.strerror, made.filename = cause.errno, cause.strerror, cause.filename
    made.args = error.args
    return made


@functools.lru_cache(64)
def _both(ours: type, theirs: type) -> Any:
    members = {
        "__module__": ours.__module__,
        "__str__": lambda self: str(self.args[0]),
        "__reduce__": lambda self: (ours, self.args),
    }
    return type(ours.__name__, (ours, theirs), members)
