"""The compiled loops against those in Python, and both against the collate that defines a batch."""

import collections
import contextlib
import dataclasses
import gc
import importlib
import importlib.util
import sys
import weakref
from decimal import Decimal
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import scheduler_simulation as simulation
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same

from stoker_protocol import collate as collating
from stoker_protocol import collations
from stoker_protocol.collate import Mismatch, collate
from stoker_protocol.collations import Pad
from stoker_protocol.layout import columns_of, layout_of
from stoker_protocol.messages.orders import Span
from stoker_protocol.messages.tasks import Slot, Task
from stoker_protocol.packing import Packed, pack, unpack
from stoker_protocol.tree import flatten, unflatten
from stoker_worker.executor import copying
from stoker_worker.executor import rows as row_writing
from stoker_worker.executor.padded_rows import PaddedRows
from stoker_worker.process.status_page import ROW

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    inside: object


DTYPES = ["u1", "<i2", ">i4", "q", "l", "f2", "f8", "c8", "?", "U2", "M8[s]", "M8[ms]", ml_dtypes.bfloat16]
VIEWS = [lambda a: a, lambda a: a.T, lambda a: a[..., ::-1] if a.ndim else a]


def array_maker(dtype, shape, view):
    return lambda n: view((np.arange(np.prod(shape, dtype=int)) + n).reshape(shape).astype(dtype))


# A maker gives the sample of each number. Makers are often nearly alike, which is what a check must tell.
leaves = st.builds(
    array_maker,
    st.sampled_from(DTYPES),
    st.sampled_from([(), (0,), (2,), (3,), (2, 2), (2, 3), (1100,)]),
    st.sampled_from(VIEWS),
).map(lambda make: lambda n: np.asarray(make(n))) | st.sampled_from(
    [
        *(int, float, bool, complex, str, Decimal, np.int8, np.int64, np.float16, np.bool_, np.complex64),
        *(ml_dtypes.bfloat16, lambda n: None, lambda n: 2**63 + n, lambda n: np.datetime64(n, "s")),
        lambda n: np.datetime64(n, "ms"),
    ]
)
CONTAINERS = [
    *(tuple, list, Box, lambda parts: Pair(parts[0], parts[-1]), lambda parts: dict(enumerate(parts))),
    lambda parts: dict(reversed(list(enumerate(parts)))),
    lambda parts: collections.OrderedDict(enumerate(parts)),
]
makers = st.recursive(
    leaves,
    lambda inner: st.builds(
        lambda wrap, parts: lambda n: wrap([make(n) for make in parts]),
        st.sampled_from(CONTAINERS),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def compiled():
    if not importlib.util.find_spec("stoker_worker._rows"):
        pytest.skip("Stoker was installed without a C compiler")
    return row_writing.RowWriter


def in_python(*arguments):
    with mock.patch.object(row_writing, "CompiledLoop", None):
        return row_writing.RowWriter(*arguments)


@pytest.fixture(scope="module", params=["compiled", "python"])
def writer_class(request):
    return request.getfixturevalue("compiled") if request.param == "compiled" else in_python


def task_for(layout, rows, first, stop, **more):
    recipe = simulation.settings().recipe
    return Task(1, 0, 0, recipe, Span(0, 0, rows), first, stop, layout, Slot(0, 0), None, None, **more)


def note():
    return memoryview(bytearray(256)).cast("q")


def write(writer_class, samples, cut):
    """The batch that tasks with these bounds leave, or None if a sample did not match."""
    layout, rows = layout_of(samples[0]), len(samples)
    memory = np.full(layout.size(rows) + 64, 0xAA, np.uint8)
    others = []
    for first, stop in cut:
        writer = writer_class(task_for(layout, rows, first, stop), layout, memory[:-64].data)
        if writer.fill(samples.__getitem__, range(first, stop), first, note()):
            return None
        others.append(writer.others())
    assert (memory[layout.offsets(rows)[-1] :] == 0xAA).all()
    joined = [[item for part in parts for item in part] for parts in zip(*others, strict=True)]
    return columns_of(layout.spec).batch(memory, rows, joined)


@settings(max_examples=250, derandomize=True, deadline=None)
@given(makers, st.data())
def test_rows_in_place_are_the_plain_collate_or_a_miss(compiled, make, data):
    samples = [make(n) for n in range(4)]
    if odd := data.draw(st.none() | makers):
        samples[2] = odd(2)
    batches = [write(each, samples, [(0, 1), (1, 4)]) for each in (compiled, in_python)]
    assert (batches[0] is None) == (batches[1] is None)
    assert odd or batches[0] is not None or str(2**63) in repr(samples[0])
    for batch in batches if batches[0] is not None else ():
        assert_same(batch, unpack(pack(collate(samples, "stack"))))


@pytest.mark.parametrize(
    "odd",
    [
        *(np.zeros(3, "f4"), np.zeros((2, 1), "f4"), np.zeros(2, "i4"), np.zeros(2, ">f4")),
        *(np.zeros(2, "f8"), np.ma.zeros(2, "f4"), [0.0, 0.0], None),
    ],
)
def test_the_rows_before_a_miss_become_samples_again(writer_class, odd):
    samples = [{"name": f"n{n}", "data": np.full(2, n, "f4"), "label": n} for n in range(6)]
    samples[4]["data"] = odd
    layout, words = layout_of(samples[0]), note()
    for task in task_for(layout, 6, 2, 6), task_for(layout, 6, 2, 6, compact=True):
        writer = writer_class(task, layout, memoryview(bytearray(layout.size(4 if task.compact else 6))))
        (missed,) = writer.fill(samples.__getitem__, range(2, 6), 2, words)
        assert missed is samples[4] and words[ROW] == 4
        assert_same(writer.samples(4), samples[2:4])


@pytest.mark.parametrize("size", [(1 << 20) + 1, (1 << 20) + 63])
def test_large_rows_at_odd_addresses(writer_class, size):
    samples = list(np.random.default_rng(0).integers(256, size=(9, size), dtype=np.uint8))
    assert_same(write(writer_class, samples, [(5, 9), (0, 5)]), np.stack(samples))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    makers,
    st.lists(st.integers(0, 5), min_size=1, max_size=5),
    st.sampled_from(["pad", Pad(1, "left", 4, True)]),
    st.data(),
)
def test_padded_rows_are_the_plain_collate_or_a_miss(compiled, make, lengths, how, data):
    def ragged(maker, number, length):
        leaves = []
        tree = flatten(maker(number), leaves)
        cut = [np.repeat(leaf[:1], length, 0) if getattr(leaf, "ndim", 0) else leaf for leaf in leaves]
        return unflatten(tree, iter(cut))

    def outcome(samples):
        try:
            return unpack(Packed(collations.apply(how, samples)).to_bytes())
        except (Mismatch, ValueError, TypeError) as error:
            return type(error).__name__

    kinds = [data.draw(st.just(make) | st.just(make) | makers) for _ in lengths]
    samples = list(map(ragged, kinds, range(len(lengths)), lengths))
    writer = PaddedRows()
    writer.learn(ragged(make, 9, 2))
    assert writer.begin(len(samples))
    status = memoryview(bytearray(64)).cast("q")
    if writer.fill(samples.__getitem__, iter(range(len(samples))), 0, status) is None:
        assert_same(outcome([writer.gathered()]), outcome(samples))
    else:
        assert_same(outcome(writer.samples(status[ROW]) + samples[status[ROW] :]), outcome(samples))


def test_padded_rows_take_tokens_up_to_a_batch_that_is_too_large(compiled):
    writer, status = PaddedRows(), memoryview(bytearray(64)).cast("q")
    writer.learn((np.arange(3), 0))
    for length, missed in (5, False), (400_000, True):
        assert writer.begin(4)
        assert (
            bool(writer.fill(lambda key, n=length: (np.arange(n), key), iter(range(4)), 0, status)) == missed
        )
    assert [(len(tokens), label) for tokens, label in writer.samples(status[ROW])] == [
        (400_000, 0),
        (400_000, 1),
    ]


@pytest.mark.parametrize("how", ["pad", Pad(7, "left")])
@pytest.mark.parametrize("longest", [999, 9001])
def test_large_padded_batches_at_odd_addresses(compiled, how, longest):
    samples = [np.arange(longest - row * 7, dtype="i4") for row in range(70)]
    writer = PaddedRows()
    writer.learn(samples[0])
    assert writer.begin(70) and not writer.fill(samples.__getitem__, range(70), 0, note())
    packed = Packed(collations.apply(how, [writer.gathered()]))
    packed.write(used := memoryview(bytearray(b"\xaa" * (packed.size + 4)))[4:])
    assert_same(unpack(used), unpack(pack(collations.apply(how, samples))))


def test_the_compiled_loop_writes_only_the_tasks_rows(compiled):
    layout = layout_of(np.zeros(100))
    with pytest.raises(ValueError, match="do not fit"):
        compiled(task_for(layout, 4, 0, 4), layout, memoryview(bytearray(3199)))
    writer = compiled(task_for(layout, 4, 1, 3), layout, memoryview(bytearray(3200)))
    for start in 0, 2:
        with pytest.raises(ValueError, match="not the task's"):
            writer.fill(lambda key: np.ones(100), range(2), start, note())


def test_a_sample_that_changes_as_it_is_read_is_a_miss(compiled):
    class Meddler:
        def __reduce__(self):
            sample.clear()
            return Decimal, (1,)

    sample = [Meddler(), np.zeros(2), 1]
    assert write(compiled, [[Decimal(1), np.zeros(2), 1], sample], [(0, 2)]) is None


def test_the_compiled_loops_keep_nothing(compiled):
    array, name = np.zeros((2, 2)).T, "".join(["na", "me"])
    sample, odd = {"a": (array, name), "b": [array.T, Box(1)]}, {"a": (array, name), "b": [array, 1]}
    plain = {"a": (array.T, name), "b": [array.T]}
    before = [sys.getrefcount(each) for each in (array, name, sample, odd)]
    assert write(compiled, [sample, sample], [(0, 2)]) and not write(compiled, [sample, odd], [(0, 2)])
    assert copying.compiled.copy_plain(plain | {"c": object()}) is None
    copy = weakref.ref(copying.compiled.copy_plain(plain)[0]["b"][0])
    gc.collect()
    assert copy() is None and before == [sys.getrefcount(each) for each in (array, name, sample, odd)]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(makers)
def test_a_plain_copy_is_the_copiers(compiled, make):
    sample = make(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copying, "compiled", None)
        expected = copying.Copier("stack", 1).take(sample)
    assert_same(copying.Copier("stack", 1).take(sample), expected)


def test_a_plain_copy_shares_nothing(compiled):
    sample = {"a": ([np.zeros(3)], "text")}
    copy, size = copying.compiled.copy_plain(sample)
    sample["a"][0].pop()[:] = 1
    assert_same((copy, size), ({"a": ([np.zeros(3)], "text")}, 24))
    sample["a"][0].append(sample)
    assert copying.compiled.copy_plain(sample) is None


@pytest.mark.parametrize("with_c", [True, False])
@pytest.mark.parametrize("odd", [np.zeros(9), Box(1), KeyError("three")])
def test_plain_samples_are_taken_up_to_an_odd_one(compiled, monkeypatch, with_c, odd):
    buffer, words, taken = np.zeros(1), note(), []

    def get(key):
        buffer[:] = key
        if key == 3 and isinstance(odd, Exception):
            raise odd
        return odd if key == 3 else (buffer, key)

    if not with_c:
        monkeypatch.setattr(copying, "compiled", None)
    copier, keys, row = copying.Copier("pad", copying._EVIDENCE_BYTES // 4 // 64), iter(range(1, 6)), 11
    with contextlib.suppress(KeyError):
        while (missed := copier.take_plain(get, keys, row, words, taken))[0] is not odd:
            taken.append(copier.take(missed[0]))
            row = words[ROW] + 1
    assert words[ROW] == 13
    assert_same(taken, [(np.array([1.0]), 1), (np.array([2.0]), 2)])


ragged = st.builds(
    array_maker,
    st.sampled_from(DTYPES),
    st.sampled_from([(), (0,), (2,), (5,), (0, 2), (1, 2), (3, 2), (3, 3), (2, 0), (2, 2, 3), (4, 2, 3)]),
    st.sampled_from(VIEWS),
).map(lambda make: np.asarray(make(1)))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(ragged, st.lists(st.integers(0, 5), min_size=1, max_size=3), st.lists(ragged, max_size=1))
def test_compiled_padding_is_pythons(compiled, model, lengths, odd):
    samples = [model[:length] if model.ndim else model for length in lengths] + odd

    def padded():
        try:
            packed = Packed(collate(samples, "pad"))
        except Mismatch as mismatch:
            return mismatch.advice
        packed.write(used := bytearray(b"\xaa" * packed.size))
        return unpack(used)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collating, "compiled", None)
        expected = padded()
    assert_same(padded(), expected)


@pytest.mark.parametrize("out", [np.ones((2, 2)), np.ones((1, 3)), np.ones((2, 3), "f4"), np.ones(2)])
def test_compiled_padding_stays_within_its_rows(compiled, out):
    with pytest.raises(ValueError, match="do not fit"):
        collating.compiled.pad_into((np.zeros(3), np.zeros(1)), out)
    assert out.all()
