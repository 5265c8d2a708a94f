"""The streams that are open in an executor, and how one is brought back to a mark."""

import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from stoker_protocol.adapting import Verbatim
from stoker_protocol.arrays import IMMUTABLE, as_array, is_numpy_scalar
from stoker_protocol.determinism import object_walk, tagged_json
from stoker_protocol.inspection.traits import is_iterable, is_one_shot
from stoker_protocol.limits import MAX_DEPTH
from stoker_protocol.messages.orders import Mark, Read
from stoker_protocol.sources import Streams
from stoker_protocol.tree import node_of, split
from stoker_worker.executor.copying import Unfit
from stoker_worker.process import task_warnings

_JSON_SAFE = (1 << 53) - 1
_COSTLY_STATE = 256 << 10  # characters
_DIFFERS = (
    "cannot be reached: stream {} did not yield the same items when it was replayed. Make it depend only on "
    'its index, its epoch and the generators that Stoker seeds, or use resume="state"'
)
_DIFFERS_SINCE_SAVE = (
    "cannot be reached: stream {} did not yield the same items when it was replayed from its last saved "
    "state. Put all that decides its items into that state, its own generators too, or use save_every=1"
)
_SAVES_OFTEN = (
    "a stream's state_dict is large, and saving it after every batch takes time. If the stream yields the "
    "same items again from a restored state, pass save_every=1000 to stoker.Streams. If not, save_every=1 "
    "ends this warning"
)
_RESTORED_DIFFERS = (
    "a stream that was restored from its state_dict does not go on with the item that it had yielded "
    "next, so "
    "samples may be lost or repeated. Put all that it holds into that state, buffers too, or use "
    'resume="replay"'
)
_LOSES_BUFFER = (
    'a shuffled Hugging Face dataset leaves its shuffle buffer out of its state, so resume="state" loses the '
    'samples in that buffer at each resume, and whenever an executor dies. resume="replay" loses none'
)


class UsedUp(Exception):
    """The source is an iterator that this process has already read from."""


class Stream:
    """One open stream. `mark` is where it stands between reads."""

    def __init__(self, made: Any, lap: int, *, by_state: bool, save_every: int | None) -> None:
        self.lap = lap
        self.mark = Mark()
        self._by_state = by_state
        self._save_every = save_every
        self._saves_next = False  # its state is saved after this read, whose items need no digest then
        self._hash = xxhash.xxh3_64()
        self._iterator: Iterator[Any]
        self._stateful = made
        self.twins_apart = False  # see Seeder
        self.first_item = 0  # the digest of this read's, by state
        self.last_size = 0  # the bytes of its last read's blob

    def start(self, mark: Mark) -> None:
        """Restores a stream that resumes by state. Any other starts at its beginning."""
        made = self._stateful
        if self._by_state and not _has_state(made):
            made = self._stateful = iter(made)
            if not _has_state(made):
                raise Unfit(
                    'is in a stream without state_dict and load_state_dict, which resume="state" needs'
                )
        if self._by_state and "datasets" in sys.modules and _has_shuffle_buffer(made):
            task_warnings.warn(_LOSES_BUFFER)
        if self._by_state and mark.saved is not None:
            made.load_state_dict(tagged_json.loads(mark.saved))
            since = sum(rows * times for rows, times in mark.reads)
            self.mark = _saved_at(mark.position - since, mark.saved)
        self._iterator = iter(made)

    def begin_read(self) -> None:
        """For one that is no replay."""
        reads = sum(times for _, times in self.mark.reads)
        self._saves_next = self._by_state and reads + 1 >= (self._save_every or 1)

    def next(self, key: object = None) -> Any:
        item = self._first_of_read() if self._by_state and not self.first_item else next(self._iterator)
        if not self._saves_next:
            _digest(item, self._hash.update, 0)
        return item

    def _first_of_read(self) -> Any:
        try:
            item = next(self._iterator)
        except StopIteration:
            self._check_restored()
            raise
        digest = xxhash.xxh3_64()
        _digest(item, digest.update, 0)
        self.first_item = digest.intdigest() & _JSON_SAFE | 1
        self._check_restored()
        return item

    def _check_restored(self) -> None:
        if self.mark.following not in (0, self.first_item):
            task_warnings.warn(_RESTORED_DIFFERS)

    def passed(self, rows: int) -> Mark:
        """Moves the mark past a full read."""
        mark, self.first_item = self.mark, 0
        if self._saves_next:
            try:
                saved = tagged_json.dumps(self._stateful.state_dict(), _warn_of_plain_dict)
            except tagged_json.NotJSON as error:
                raise Unfit(f"is in a stream whose state_dict {error}") from None
            if self._save_every is None and len(saved) > _COSTLY_STATE:
                task_warnings.warn(_SAVES_OFTEN)
            self.mark = _saved_at(mark.position + rows, saved)
            return self.mark
        *earlier, (size, times) = mark.reads or [(rows, 0)]
        latest = [(rows, times + 1)] if size == rows else [(size, times), (rows, 1)]
        self._hash.update(struct.pack("<Q", mark.digest))
        digest = self._hash.intdigest() & _JSON_SAFE
        reads = (*earlier, *latest)
        self.mark = Mark(mark.position + rows, reads, digest, mark.saved, saved_digest=mark.saved_digest)
        self._hash.reset()
        return self.mark


class OpenStreams:
    """`before_item(position, starts_read)` is called ahead of each replayed item, and with None to open."""

    def __init__(self, source: Any, exclusive: bool, before_item: Callable[[int | None, bool], None]) -> None:
        self._source = source
        self._by_state = isinstance(source, Streams) and source.resume == "state"
        self._exclusive = exclusive
        self._before_item = before_item
        self._open: dict[tuple[int, int], Stream] = {}
        self.used = False  # an iterator was read from, and cannot be opened again

    def take(self, feed: int, read: Read) -> Stream:
        """The stream at the read's mark. Unless it is put back, it is dropped."""
        stream = self._open.pop((feed, read.stream), None)
        if stream and stream.lap == read.lap and _same(stream.mark, read.mark):
            return stream
        del stream  # let the old one close its files first
        if self._exclusive:
            self._open.clear()  # the queue keeps readers apart; one that is displaced anyway will replay
        self._before_item(None, True)
        save_every = self._source.save_every if self._by_state else None
        stream = Stream(self._make(read.stream), read.lap, by_state=self._by_state, save_every=save_every)
        stream.start(read.mark)
        try:
            for rows, times in read.mark.reads:
                for _ in range(times):
                    for row in range(rows):
                        self._before_item(stream.mark.position + row, row == 0)
                        stream.next()
                    stream.passed(rows)
        except StopIteration:
            raise self.replay_differs(read) from None
        if (stream.mark.position, stream.mark.digest) != (read.start, read.mark.digest):
            raise self.replay_differs(read)
        stream.mark = replace(read.mark, saved_digest=stream.mark.saved_digest)
        return stream

    def replay_differs(self, read: Read) -> Unfit:
        return Unfit(
            (_DIFFERS_SINCE_SAVE if self._by_state and read.mark.reads else _DIFFERS).format(read.stream)
        )

    def mark_at(self, feed: int, read: Read, room: int) -> Mark | None:
        """That of the stream, if it is open at the read's position. Its items must also still fit the
        read's `room`, or the reads that were sent before they grew would overshoot the trainer's memory."""
        stream = self._open.get((feed, read.stream))
        if stream and (stream.lap, stream.mark.position) == (read.lap, read.start):
            return stream.mark if stream.last_size <= 2 * room else None
        return None

    def has_twins_apart(self, feed: int, read: Read) -> bool:
        stream = self._open.get((feed, read.stream))
        return bool(stream and stream.lap == read.lap and stream.twins_apart)

    def put_back(self, feed: int, read: Read, stream: Stream) -> None:
        self._open[feed, read.stream] = stream

    def forget(self, feed: int) -> None:
        self._open = {key: stream for key, stream in self._open.items() if key[0] != feed}

    def _make(self, index: int) -> Any:
        source = self._source
        if isinstance(source, Streams):
            return source.fn(index, source.count)
        if not is_iterable(source):
            return source()
        if is_one_shot(source):
            if self.used:
                raise UsedUp
            self.used = True
        return source


def _saved_at(position: int, saved: str) -> Mark:
    return Mark(position, saved=saved, saved_digest=xxhash.xxh3_64_intdigest(saved.encode()) >> 1 | 1)


def _same(own: Mark, given: Mark) -> bool:
    """A trainer of release 0.1 gives marks back without `saved_digest`."""
    return own == replace(given, saved_digest=own.saved_digest)


def _has_shuffle_buffer(made: Any) -> bool:
    held = object_walk.walk({"stream": made})
    return any(type(value).__name__ == "BufferShuffledExamplesIterable" for _, value in held)


def _warn_of_plain_dict(cls: type) -> None:
    task_warnings.warn(
        f"a stream's state_dict holds a {cls.__name__}, which load_state_dict will get as a plain "
        "dict: convert "
        "it back there"
    )


def _has_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _digest(value: Any, update: Callable[[Any], None], depth: int) -> None:
    """Saved states hold these digests, so this is frozen. Other objects count by their class alone, since
    equal objects need not pickle alike."""
    cls: type = type(value)
    if cls is bytes:
        update(value)
    elif cls is int:
        update(b"%x," % value)
    elif cls in IMMUTABLE or cls is np.str_:
        update(str(value).encode(errors="surrogatepass") + b",")
    elif cls is Verbatim:
        _digest(value.value, update, depth)
    elif (node := node_of(cls)) and depth < MAX_DEPTH:
        for child in split(value, node)[1]:
            _digest(child, update, depth + 1)
    elif (array := np.asarray(value) if is_numpy_scalar(cls) else as_array(value)) is not None:
        if not array.dtype.hasobject and not array.dtype.names:  # records may have padding
            update(array.tobytes() if array.nbytes < 4096 else np.ravel(array).view(np.uint8))
    else:
        update(cls.__name__.encode())
