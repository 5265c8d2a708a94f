"""A wrong answer has no speed. The contestants shuffle in their own ways, so only contents are compared."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.corpus.documents import END, Documents
from benchmarks.corpus.photographs import Photographs, decoded
from benchmarks.race.pipelines.job import ROW


def images(batch: Sequence[Any], photographs: Photographs, batch_size: int) -> None:
    pixels, labels = map(np.asarray, batch)
    expected = np.stack(list(map(decoded, photographs.jpegs())))[labels]
    if len(labels) != batch_size or pixels.dtype != expected.dtype or not np.array_equal(pixels, expected):
        raise AssertionError(f"a batch is not {batch_size} photographs with their labels")


def rows(batch: Sequence[Any], documents: Documents, batch_size: int) -> None:
    """Each row is pieces of the documents, which are whole unless an end of the row cuts them."""
    leaves = [np.asarray(leaf) for leaf in batch]
    if len(leaves) < 2 or {leaf.shape for leaf in leaves} != {(batch_size, ROW)}:
        raise AssertionError(f"a batch has arrays of the shapes {[leaf.shape for leaf in leaves]}")
    corpus = np.append(np.uint16(END), documents.joined()).tobytes()
    for tokens, positions, *segments in zip(*leaves, strict=True):
        filled = np.count_nonzero(segments[0]) if segments else ROW
        if filled < ROW and tokens[filled - 1] != END:
            raise AssertionError("a row is padded in the middle of a document")
        starts = [0, *(np.flatnonzero(tokens[: filled - 1] == END) + 1)]
        for number, (start, end) in enumerate(zip(starts, [*starts[1:], filled], strict=True), 1):
            if tokens[max(start - 1, 0) : end].astype(np.uint16).tobytes() not in corpus:
                raise AssertionError("a row has tokens that no document has")
            if not np.array_equal(positions[start:end], np.arange(end - start)):
                raise AssertionError("a row's positions do not count from 0 in each piece")
            if segments and (segments[0][start:end] != number).any():
                raise AssertionError("a row's segments do not number its pieces")


def count_tokens(batch: Sequence[Any]) -> int:
    """Without the padding, which is rare, and ends its row."""
    if len(batch) < 3 or (segments := np.asarray(batch[2]))[:, -1].all():
        return len(batch[0]) * ROW
    return int(np.count_nonzero(segments))


def digests(batch: Sequence[Any]) -> set[int]:
    """One for each row."""
    return {zlib.crc32(row.tobytes()) for row in np.asarray(batch[0])}
