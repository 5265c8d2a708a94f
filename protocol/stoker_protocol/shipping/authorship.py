"""What lets a worker see that one job is an edit of another. None of it is part of a job's identity."""

import contextlib
import os
import sys
import types
from collections.abc import Iterable

import xxhash


def author() -> str:
    """One user, in one folder of one machine."""
    folder = ""
    with contextlib.suppress(OSError):
        folder = os.getcwd()
    return _digest((os.uname().nodename, os.getuid(), folder))


def script(definitions: Iterable[types.CodeType]) -> dict[str, str]:
    """Digests of the code that is not shipped as files: the script, and the functions that go by value."""
    found = {
        code.co_qualname: _digest((code.co_code, code.co_names, _plain_constants(code)))
        for code in definitions
        if "<lambda>" not in code.co_qualname  # which names many
    }
    if isinstance(path := getattr(sys.modules.get("__main__"), "__file__", None), str):
        with contextlib.suppress(OSError):
            stat = os.stat(path)
            found[ascii(os.path.basename(path))] = _digest((stat.st_size, stat.st_mtime_ns))
    return found


def _plain_constants(code: types.CodeType) -> list[object]:
    return [
        hex(each) if type(each) is int else each for each in code.co_consts if type(each) in (str, float, int)
    ]


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
