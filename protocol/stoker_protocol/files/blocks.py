"""Cuts a block into windows.

The cut is frozen. It follows from the data and the two limits alone, and a reader that is opened at a
window's locator cuts as the one that got there by reading.
"""

import contextlib
import errno
from collections.abc import Iterator
from typing import BinaryIO, Self

from stoker_protocol.files import window_form
from stoker_protocol.files.connections import driver_of
from stoker_protocol.files.description import BadFile, Files, quoted, scheme_of
from stoker_protocol.files.extensions import compression_of, format_of
from stoker_protocol.files.formats import format_named
from stoker_protocol.files.packages import ZSTD, imported
from stoker_protocol.files.streams import open_raw
from stoker_protocol.files.window_form import Cut, Cutter
from stoker_protocol.messages.windows import Block, Locator

__all__ = ["BlockReader", "Cut", "count", "preload"]

_NOT_THE_FILES_FAULT = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)


def preload(files: Files) -> None:
    """Imports what reading will need, as far as the names tell. What is missing is reported when it is
    used."""
    kinds = {
        (scheme_of(path), files.format or format_of(path), compression_of(path)): path for path in files.paths
    }
    for (scheme, format, compression), path in kinds.items():
        with contextlib.suppress(BadFile):
            if scheme:
                driver_of(path)
            format_named(format or "parquet", path)
            if compression == "zstd":
                imported(ZSTD, path)


def count(files: Files, block: Block) -> int:
    with BlockReader(files, block, ()) as reader, reader._reading() as cutter:
        return cutter.count()


class BlockReader:
    """For one thread at a time. An error closes it."""

    def __init__(self, files: Files, block: Block, at: Locator) -> None:
        self._path = block.file.path
        self._format = format_named(block.file.format, self._path)
        self._raw = open_raw(files, block.file)
        self._cutter: Cutter | None = None
        with self._guarded():
            self._cutter = self._format.cutter(self._raw, files, block, tuple(at))

    def write_window(self, out: BinaryIO, records: int, size: int) -> Cut:
        """Writes up to `records` records, of which the last is the one that reaches `size` bytes, and
        flushes.

        Only a block with no records left gives a window of none.
        """
        with self._reading() as cutter:
            return window_form.write(cutter, out, records, size)

    def close(self) -> None:
        self._cutter = None
        self._raw.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Cutter]:
        if self._cutter is None:
            raise ValueError("the reader is closed")
        with self._guarded():
            yield self._cutter

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            self._raw.between_windows()
            try:
                yield
            except (BadFile, MemoryError):
                raise
            except Exception as error:  # each library has its own for bad data
                if isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT:
                    raise
                self._raw.between_windows()
                state = (
                    "is cut off" if isinstance(error, EOFError) else f"cannot be read as {self._format.title}"
                )
                raise BadFile(f"{quoted(self._path)} {state}: {' '.join(str(error).split())}") from error
            self._raw.between_windows()
            on_error.pop_all()
