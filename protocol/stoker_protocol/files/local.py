"""Finds and opens the files of this machine."""

import contextlib
import glob
import io
import os
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stoker_protocol.files.description import BadFile, quoted
from stoker_protocol.messages.windows import File


class Found(NamedTuple):
    path: str
    size: int
    version: str
    is_folder: bool = False


def changed(file: File) -> BadFile:
    return BadFile(f"{quoted(file.path)} has changed since it was listed")


def is_hidden(name: str) -> bool:
    """Spark and Hadoop start the names of markers and of unfinished output with an underscore."""
    return name.startswith((".", "_"))


def look_up(path: str) -> Found | None:
    with _explained(path):
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(path):
                raise BadFile(f"{quoted(path)} is a link to a file that does not exist") from None
            return None
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
        raise BadFile(f"{quoted(path)} is a pipe or a device, which cannot be read twice")
    return Found(path, status.st_size, str(status.st_mtime_ns), stat.S_ISDIR(status.st_mode))


def below(folder: str, parents: tuple[str, ...] = ()) -> Iterator[str]:
    """The paths of its files at any depth. Links are followed, except in a circle."""
    real = os.path.realpath(folder)
    if real in parents:
        return
    with _explained(folder), os.scandir(folder) as entries:
        visible = [(entry.path, entry.is_dir()) for entry in entries if not is_hidden(entry.name)]
    for path, is_folder in visible:
        yield from below(path, (*parents, real)) if is_folder else [path]


def matches(pattern: str) -> list[str]:
    """Its leading folders that exist are no part of the pattern, whatever their names."""
    root = os.path.dirname(pattern)
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    names = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    return [os.path.join(root, name).rstrip("/") for name in names]


class LocalFile(io.FileIO):
    """Has the methods of a `RemoteFile`. The kernel does the reading ahead."""

    def __init__(self, file: File) -> None:
        self._file = file
        with _explained(file.path):
            super().__init__(file.path)

    def expect(self, ranges: Sequence[tuple[int, int]], *, in_order: bool) -> None:
        pass

    def forget_before(self, offset: int) -> None:
        pass

    def between_windows(self) -> None:
        status = os.fstat(self.fileno())
        if (status.st_size, str(status.st_mtime_ns)) != (self._file.size, self._file.version):
            raise changed(self._file)


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadFile(f"{quoted(path)} cannot be read: {error.strerror}") from None
