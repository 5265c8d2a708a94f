"""A serial program that defines a pipeline's order. It shares only hashes and the shuffle with Stoker.

A source here is `(files, steps)`. Each file is a list of records and makes one block; `files` is a `range`
for an indexed source. A step is a function from a window's list of samples to another.
"""

import hashlib
import itertools
import struct
from fractions import Fraction

import xxhash

from stoker_protocol.determinism.permutation import shuffled
from stoker_protocol.determinism.seeds import derive


def chunks(items, size):
    return [items[at : at + size] for at in range(0, len(items), size)]


def order_of(count, seed, lap, shuffle):
    return shuffled(count, seed, lap, 0, count) if shuffle else list(range(count))


def windows_of(blocks, lanes):
    """Each open block gives a window in turn. One that has ended makes way for the next."""
    waiting, opened = [list(block) for block in blocks], []
    while waiting or opened:
        while waiting and len(opened) < lanes:
            opened.append(waiting.pop(0))
        block = opened.pop(0)
        yield from block[:1]
        opened += [block[1:]] if block[1:] else []


def one_pass(name, files, steps, *, seed, lap, shuffle, records, per_round):
    seed = derive("source", seed, xxhash.xxh64_intdigest(name.encode()), 0)
    if isinstance(files, range):
        samples = [files[index] for index in order_of(len(files), seed, lap, shuffle)]
        if not steps:
            yield from samples
            return
        blocks = [[window] for window in chunks(samples, records)]
    else:
        blocks = [chunks(files[number], records) for number in order_of(len(files), seed, lap, shuffle)]
    width = per_round if shuffle else 1
    for number, windows in enumerate(chunks(list(windows_of(blocks, width)), width)):
        items = []
        for window in windows:
            for step in steps:
                window = step(window)
            items += window
        draws = hashlib.shake_128(struct.pack("<3Q", seed, lap, number)).digest(8 * len(items))
        keys = struct.unpack(f"<{len(items)}Q", draws) if shuffle else range(len(items))
        yield from (items[at] for at in sorted(range(len(items)), key=keys.__getitem__))


def source_at(position, weights):
    """`weights` are pairs of a name and an integer, by name."""
    if len(weights) == 1:
        return weights[0][0]
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    share = Fraction(sum(weight for _, weight in left), sum(weight for _, weight in weights))
    before, after = (int(count * share + Fraction(1, 2)) for count in (position, position + 1))
    return source_at(before, left) if after > before else source_at(position - before, right)


def mixed(sources, weights, **settings):
    def passes(name):
        return itertools.chain.from_iterable(
            one_pass(name, *sources[name], lap=lap, **settings) for lap in itertools.count()
        )

    streams = {name: passes(name) for name in sources}
    whole = [
        (name, round(Fraction(weights[name], sum(weights.values())) * 10**12)) for name in sorted(weights)
    ]
    return (next(streams[source_at(position, whole)]) for position in itertools.count())


def row_of(pieces, length):
    room = [0] * (length - sum(map(len, pieces)))
    return {
        "tokens": [token for piece in pieces for token in piece] + room,
        "positions": [at for piece in pieces for at in range(len(piece))] + room,
        "segments": [number for number, piece in enumerate(pieces, 1) for _ in piece] + room,
    }


def concat(length):
    def step(samples):
        tokens = [(number, token) for number, sample in enumerate(samples) for token in sample]
        rows = [itertools.groupby(row, key=lambda pair: pair[0]) for row in chunks(tokens, length)]
        return [row_of([[token for _, token in piece] for _, piece in row], length) for row in rows]

    return step


def best_fit(length):
    """With overlong="split"."""

    def step(samples):
        pieces, rows = [piece for sample in samples for piece in chunks(sample, length)], []
        for number in sorted(range(len(pieces)), key=lambda number: -len(pieces[number])):
            filled = [sum(len(pieces[each]) for each in row) for row in rows]
            fitting = [at for at in range(len(rows)) if filled[at] + len(pieces[number]) <= length]
            if not fitting:
                rows.append([])
            rows[max(fitting, key=filled.__getitem__, default=-1)].append(number)
        return [row_of([pieces[each] for each in row], length) for row in sorted(map(sorted, rows))]

    return step
