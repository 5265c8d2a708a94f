"""The last finder on `sys.meta_path`: asks the server for a module that the worker lacks, and waits.

A template's forks all share one channel for that, and each question brings a channel for its answer.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType

from stoker_protocol.inspection import origins
from stoker_protocol.messages.local import Lack, Provided
from stoker_protocol.system import channel
from stoker_protocol.system.channel import Channel, Hangup


class PackageFinder:
    """Takes over `fd`. All that is shipped to this worker lies below `shipped`."""

    def __init__(self, fd: int, shipped: str) -> None:
        self._server: Channel[None] = Channel(fd, None)
        self._shipped = os.path.join(shipped, "")

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        # Only a namespace package can have parts in other distributions.
        in_namespace = getattr(sys.modules.get(parent), "__dict__", {}).get("__file__") is None
        if name.partition(".")[0] in origins.EVERYWHERE or not in_namespace or not name.isprintable():
            return None
        callers = list(_callers(sys._getframe(1)))
        only_looking = bool(callers) and callers[0].f_globals.get("__name__") == "importlib.util"
        if self._is_optional(callers, only_looking):
            return None
        answer = self._ask(name)
        if answer.refusal and not only_looking:
            raise ModuleNotFoundError(f"No module named {name!r}, and {answer.refusal}", name=name)
        if new := [folder for folder in map(os.fsdecode, answer.folders) if folder not in sys.path]:
            sys.path += new
            importlib.invalidate_caches()
        # Another thread may have added the folder since this import began.
        return PathFinder.find_spec(name, path) if answer.folders else None

    def _ask(self, name: str) -> Provided:
        with contextlib.suppress(Hangup, OSError):  # the job is ending, or has closed our descriptor
            ours, theirs = channel.pair()
            with contextlib.closing(Channel[Provided](ours, Provided)) as answers:
                try:
                    self._server.send(Lack(name), fds=[theirs])
                finally:
                    os.close(theirs)
                return answers.receive()[0][0]
        return Provided([])

    def _is_optional(self, callers: list[FrameType], only_looking: bool) -> bool:
        """Whether one of the worker's own libraries only looks for it, or tries it as it is imported.

        torch alone tries a dozen, and would bring in gigabytes that the job does not use.
        """
        tried = False
        for frame in callers[only_looking:]:
            file = frame.f_code.co_filename
            if file.startswith(self._shipped) or not origins.is_installed(file):
                return False
            tried = tried or _is_in_try(frame)
            importing = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
            if only_looking or (tried and importing):
                return True
        return False


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first, without the import system's own."""
    while frame:
        frozen = frame.f_code.co_filename.startswith("<frozen importlib._bootstrap")
        if not frozen and frame.f_globals.get("__name__") != "importlib":
            yield frame
        frame = frame.f_back


def _is_in_try(frame: FrameType) -> bool:
    import dis

    entries = getattr(dis.Bytecode(frame.f_code), "exception_entries", ())
    return any(entry.start <= frame.f_lasti < entry.end for entry in entries)
