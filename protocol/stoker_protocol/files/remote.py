"""Reads a store's file in pieces, and reads ahead of the reader.

A format's reader says which ranges it will need. Those are cut into pieces in a way that does not depend on
where it starts, so that the disk cache finds them again. All the readers of a process share one budget, in
which the piece that has gone unused longest makes way.
"""

import bisect
import io
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any

from stoker_protocol.files import disk_cache, stores
from stoker_protocol.files.connections import connections
from stoker_protocol.files.description import Files
from stoker_protocol.files.retries import Passing
from stoker_protocol.messages.windows import File

PIECE_BYTES = 2 << 20
BUDGET_BYTES = 64 << 20
SMALL_FILE_BYTES = 256 << 10  # one that is read whole if its footer is needed

_AHEAD_BYTES, _AHEAD_PIECES = 8 << 20, 8
_UNEXPECTED_BYTES = 64 << 10  # the least that is read outside the expected ranges


@dataclass(eq=False, slots=True)
class _Piece:
    start: int
    stop: int
    used: int = 0  # bytes that the reader has taken
    is_spent: bool = False  # it is not read ahead again


class _Budget:
    def __init__(self) -> None:
        self.readers: weakref.WeakSet[RemoteFile] = weakref.WeakSet()
        self._held: dict[_Piece, Future[bytes]] = {}  # the longest unused first
        self._bytes = 0
        self._lock = threading.RLock()  # the collector may close a reader at any time

    def __contains__(self, piece: _Piece) -> bool:
        return piece in self._held

    def use(self, piece: _Piece) -> Future[bytes] | None:
        with self._lock:
            if future := self._held.pop(piece, None):
                self._held[piece] = future
            return future

    def hold(self, piece: _Piece, future: Future[bytes]) -> None:
        with self._lock:
            self.drop(piece)
            self._held[piece] = future
            self._bytes += piece.stop - piece.start
            while self._bytes > BUDGET_BYTES:
                self.drop(next(iter(self._held)))

    def drop(self, piece: _Piece) -> None:
        with self._lock:
            if future := self._held.pop(piece, None):
                self._bytes -= piece.stop - piece.start
                future.cancel()


_budget = _Budget()
_inherited: list[_Budget] = []


class RemoteFile(io.RawIOBase):
    def __init__(self, files: Files, file: File) -> None:
        self._files, self._file = files, file
        self._pieces: list[_Piece] = []
        self._first = 0  # the pieces before it are forgotten
        self._in_order = False
        self._unexpected = 0, b""  # the last read outside the pieces, and its offset
        self._offset = self._window_bytes = 0
        self._cache = disk_cache.cache_of(files) if file.version else None
        _budget.readers.add(self)

    def expect(self, ranges: Sequence[tuple[int, int]], *, in_order: bool) -> None:
        """Each byte of them will be read once. Unless `in_order`, the reader may go back and forth."""
        joined: list[list[int]] = []
        for start, stop in sorted(ranges):
            if joined and start <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], stop)
            else:
                joined.append([start, stop])
        self._in_order = in_order
        self._pieces = [
            _Piece(offset, min(offset + PIECE_BYTES, stop, self._file.size))
            for start, stop in joined
            for offset in range(max(start, 0), min(stop, self._file.size), PIECE_BYTES)
        ]

    def forget_before(self, offset: int) -> None:
        while self._first < len(self._pieces) and self._pieces[self._first].stop <= offset:
            self._spend(self._pieces[self._first])
            self._first += 1

    def between_windows(self) -> None:
        """Each request checks the version, so this need not."""
        self._window_bytes = 0

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._offset + size, self._file.size)
        parts = []
        while self._offset < stop:
            parts.append(self._take(stop - self._offset))
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        if self._offset >= self._file.size:
            return 0
        part = self._take(len(buffer))
        buffer[: len(part)] = part
        return len(part)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self._offset, self._file.size)[whence]
        if offset < 0:
            raise ValueError("an offset lies before the start of the file")
        self._offset = offset
        return offset

    def tell(self) -> int:
        return self._offset

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        for piece in self._pieces:
            _budget.drop(piece)
        self._pieces, self._unexpected = [], (0, b"")
        _budget.readers.discard(self)
        super().close()

    def _take(self, most: int) -> memoryview:
        offset = self._offset
        if self._in_order:
            self.forget_before(offset)
        start, data = self._unexpected
        index = bisect.bisect(self._pieces, offset, key=lambda piece: piece.start) - 1
        piece = self._pieces[index] if index >= 0 and offset < self._pieces[index].stop else None
        if not start <= offset < start + len(data):
            start, data = (piece.start, self._content(index)) if piece else self._read_unexpected(most)
        part = memoryview(data)[offset - start :][:most]
        self._offset += len(part)
        self._window_bytes += len(part)
        if piece:
            piece.used += min(len(part), piece.stop - offset)
            if piece.used == piece.stop - piece.start:
                self._spend(piece)
        return part

    def _spend(self, piece: _Piece) -> None:
        piece.is_spent = True
        _budget.drop(piece)

    def _content(self, index: int) -> bytes:
        piece = self._pieces[index]
        future = _budget.use(piece)
        self._read_ahead(index + 1)
        if future and not future.cancel():  # one that still waits for a thread is read here
            try:
                return future.result()
            except (Passing, CancelledError):
                pass
        data = self._fetch(piece.start, piece.stop)
        future = Future()
        future.set_result(data)
        _budget.hold(piece, future)
        return data

    def _read_ahead(self, index: int) -> None:
        """As far as a reader's share of the budget goes, or further within a window that proves large."""
        share = BUDGET_BYTES // max(len(_budget.readers), 1) - PIECE_BYTES
        room = min(max(share, self._window_bytes), _AHEAD_BYTES)
        for piece in self._pieces[index : index + _AHEAD_PIECES]:
            room -= piece.stop - piece.start
            if room < 0:
                return
            if not piece.is_spent and piece not in _budget:
                _budget.hold(piece, connections().threads.submit(self._fetch, piece.start, piece.stop, True))

    def _read_unexpected(self, wanted: int) -> tuple[int, bytes]:
        """A footer, or the rest of a line. One that follows another is twice as long."""
        size = self._file.size
        previous, data = self._unexpected
        least = max(_UNEXPECTED_BYTES, 2 * len(data) * (previous + len(data) == self._offset))
        start = min(self._offset, max(size - _UNEXPECTED_BYTES, 0))
        stop = min(self._offset + min(max(wanted, least), PIECE_BYTES), size)
        if size <= SMALL_FILE_BYTES:
            start, stop = 0, size
        self._unexpected = start, self._fetch(start, stop)
        return self._unexpected

    def _fetch(self, start: int, stop: int, once: bool = False) -> bytes:
        if self._cache and (data := self._cache.get(self._file, start, stop)) is not None:
            return data
        data = stores.read(self._files, self._file, start, stop, once=once)
        if self._cache:
            self._cache.put(self._file, start, data)
        return data


def _after_fork() -> None:
    global _budget
    _inherited.append(_budget)  # freeing it would only dirty shared pages
    _budget = _Budget()


os.register_at_fork(after_in_child=_after_fork)
