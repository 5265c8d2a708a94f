"""A batch equals a plain collate of its samples, whatever their leaves, layouts and nesting."""

import collections
import dataclasses
import datetime
import enum
import fractions
import gc
from pathlib import PurePath

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, batches_of
from sources import SLOW, Indexed

import stoker

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED GREEN")


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    image: object
    label: object


def grid(index):
    return np.arange(24).reshape(4, 6) + index


def read_only(array):
    array.flags.writeable = False
    return array


def records(index):
    return np.array([(index, 0.5), (1, index)], dtype=[("id", "i2"), ("score", "f8")])


DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g", "c8", "c16"]
SAMPLES = {
    "numeric dtypes": lambda i: {dtype: grid(i).astype(dtype) for dtype in DTYPES},
    "bfloat16": lambda i: grid(i).astype(ml_dtypes.bfloat16),
    "big-endian": lambda i: grid(i).astype(">i4"),
    "times": lambda i: (grid(i).astype("datetime64[s]"), grid(i).astype("timedelta64[ms]")),
    "text arrays": lambda i: (grid(i).astype("U3"), grid(i).astype("S3")),
    "structured": records,
    "object arrays": lambda i: np.array([str(i), None, i], dtype=object),
    "layouts": lambda i: {
        "fortran": np.asfortranarray(grid(i)),
        "transposed": grid(i).reshape(2, 3, 4).transpose(1, 2, 0),
        "strided": grid(i)[::2, ::-3],
        "broadcast": np.broadcast_to(np.int16(i), (3, 5)),
        "read-only": read_only(grid(i)),
        "unaligned": np.frombuffer(b"\0" + grid(i).tobytes(), np.int64, offset=1),
    },
    "empty arrays": lambda i: (np.zeros((0, 3), "f4"), np.zeros((2, 0), "u1")),
    "python scalars": lambda i: (i % 2 == 0, i, 2**62 + i, i / 3, complex(i, 1), float("nan")),
    "numpy scalars": lambda i: (
        np.bool_(i % 2),
        np.uint8(i),
        np.float16(i),
        np.array(i, "f4"),
        np.datetime64(i, "D"),
    ),
    "strings": lambda i: ("é\0" * i, b"\0" * i, "\udc80", None),
    "other objects": lambda i: (
        PurePath(str(i)),
        fractions.Fraction(i, 7),
        {i},
        Colour.RED,
        datetime.date.min,
    ),
    "nesting": lambda i: {"b": [grid(i), (i, {"deep": Point(i, str(i))})], "a": Example(grid(i), [i, 1.5])},
    "keys": lambda i: {0: i, (1, "a"): i, None: i, b"k": i},
    "ordered dict": lambda i: collections.OrderedDict(b=i, a=grid(i)),
    "empty containers": lambda i: {"dict": {}, "list": [], "tuple": (), "value": i},
}

# Each of these changes from one form to another at a chosen index.
CHANGES = {
    "wider dtype": (lambda i: grid(i).astype("u1"), lambda i: grid(i).astype("f4") + 0.5),
    "narrower dtype": (lambda i: grid(i) + 0.25, lambda i: grid(i).astype("i2")),
    "dtype of the same size": (lambda i: grid(i).astype("i4"), lambda i: grid(i).astype("f4") + 0.5),
    "byte order": (lambda i: grid(i).astype("<i4"), lambda i: grid(i).astype(">i4")),
    "memory order": (grid, lambda i: np.asfortranarray(grid(i))),
    "int to float": (int, lambda i: i + 0.5),
    "float to int": (lambda i: i + 0.5, int),
    "bool to int": (lambda i: i % 2 == 0, int),
    "python to numpy scalar": (float, np.float32),
    "longer text": (lambda i: np.array(["a"]), lambda i: np.array(["longer"])),
    "string to None": (str, lambda i: None),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_every_kind_of_sample_is_stacked(load, workers, kind):
    source = Indexed(100, SAMPLES[kind])
    assert_same(list(load(source, 6, workers=workers, prefetch=2)), batches_of(source, 6))


def test_every_kind_of_sample_is_stacked_across_executors(load):
    def everything(index):
        return {kind: sample(index) for kind, sample in SAMPLES.items()}

    assert_same(
        list(load(Indexed(40, everything, SLOW), 6, workers=3)), batches_of(Indexed(40, everything), 6)
    )


@pytest.mark.parametrize("kind", ["layouts", "python scalars", "numpy scalars", "strings", "nesting"])
def test_without_a_batch_size_items_arrive_as_they_are(load, kind):
    source = Indexed(30, lambda i: SAMPLES[kind](i)[:-1] if kind == "python scalars" else SAMPLES[kind](i))
    assert_same(list(load(source, None)), [source[i] for i in range(30)])


@pytest.mark.parametrize("delay", [0, SLOW / 5])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.long_after_first
def test_a_leaf_may_change_within_a_batch_or_between_batches(load, change, delay):
    usual, odd = CHANGES[change]
    odd_ones = {20, 37, 51, *range(60, 72)}  # a first, a middle and a last row, then whole batches

    def sample(index):
        return {"before": index, "leaf": (odd if index in odd_ones else usual)(index), "after": grid(index)}

    assert_same(list(load(Indexed(84, sample, delay), 4, prefetch=2)), batches_of(Indexed(84, sample), 4))


def test_shape_and_nesting_may_change_between_batches(load):
    forms = [grid, lambda i: grid(i).reshape(6, 4), lambda i: {"a": i}, lambda i: {"b": i}, lambda i: (i, i)]
    forms += [lambda i: [i, i], lambda i: Point(i, i), lambda i: Example(i, i), str]
    source = Indexed(4 * 5 * len(forms), lambda i: forms[i // 20](i))
    assert_same(list(load(source, 4, prefetch=2)), batches_of(source, 4))


def test_dict_values_are_matched_by_key_and_not_by_place(load):
    source = Indexed(60, lambda i: {"a": i, "b": -i} if i % 7 else {"b": -i, "a": i})
    assert_same(list(load(source, 4, prefetch=2)), batches_of(source, 4))


def test_an_int_beyond_int64_is_not_wrapped_around(load):
    values = [*range(40), 2**70, 1]
    assert [value for batch in load(values, 2, prefetch=2) for value in batch] == values


@pytest.mark.parametrize("collate", ["stack", "pad", "list", "concat", list], ids=str)
def test_a_callback_may_reuse_its_buffers(load, workers, collate):
    array, label = np.zeros(5, int), bytearray(1)
    reused = {"array": array, "label": label}

    def refill(index):
        array[:], label[0] = index, index
        return [reused] if collate == "concat" else reused

    for step, batch in enumerate(load(Indexed(200, refill), 20, collate=collate, workers=workers)):
        if collate is list:
            batch = {name: [sample[name] for sample in batch] for name in reused}
        rows = batch["array"].data if collate == "pad" else batch["array"]
        expected = list(range(20 * step, 20 * step + 20))
        assert [row[-1] for row in rows] == [label[0] for label in batch["label"]] == expected
    assert step == 9


def test_a_memory_map_is_stacked_and_a_masked_array_keeps_its_mask(load, tmp_path):
    np.save(tmp_path / "grid.npy", grid(0))
    mapped = np.load(tmp_path / "grid.npy", mmap_mode="r")
    ((rows, masked),) = load(Indexed(4, lambda i: (mapped[i], np.ma.masked_equal([0, 1, 2, 3], i))), 4)
    assert_same(rows, grid(0))
    assert [each.mask.tolist() for each in masked] == np.eye(4, dtype=bool).tolist()


def test_a_dataclass_is_not_validated_again_as_a_batch(load):
    @dataclasses.dataclass
    class Box:
        width: int
        area: int = dataclasses.field(init=False)

        def __post_init__(self):
            self.area = int(self.width) ** 2

    (batch,) = load(Indexed(3, Box), 3)
    assert (batch.width.tolist(), batch.area.tolist()) == ([0, 1, 2], [0, 1, 4])


@pytest.mark.parametrize("calls", ["", "freeze", "unfreeze", "freeze unfreeze freeze"])
def test_the_trainers_classes_are_told_from_those_of_set_up_whatever_it_does_to_the_collector(load, calls):
    Ours = collections.namedtuple("Ours", "theirs")

    def build():
        theirs = collections.namedtuple("Theirs", "index")
        for name in calls.split():
            getattr(gc, name)()
        return Indexed(2, lambda index: Ours(theirs(index)))

    (batch,) = load(stoker.Factory(build), 2, start="fork")
    assert (type(batch), type(batch.theirs).__name__, batch.theirs.index.tolist()) == (Ours, "Theirs", [0, 1])


def test_local_classes_come_back_as_the_same_classes(load, start):
    Pair = collections.namedtuple("Pair", "left right")

    @dataclasses.dataclass
    class Record:
        pair: Pair

    class Token:
        pass

    for batch in load(Indexed(20, lambda i: Record(Pair(i, Token()))), 2, start=start):
        assert (type(batch), type(batch.pair), type(batch.pair.right[1])) == (Record, Pair, Token)
    assert batch.pair.left.tolist() == [18, 19]


def test_classes_of_the_main_script_come_back_as_the_same_classes(script, start):
    run = script(f"""
        import dataclasses, typing

        class Pair(typing.NamedTuple):
            left: int
            right: object

        @dataclasses.dataclass
        class Record:
            pair: Pair

        class Token:
            def where(self):
                return place

        class Broken(Exception):
            pass

        def sample(index):
            if index == 2:
                raise Broken
            return Record(Pair(index, Token()))

        place = "before"
        with stoker.Loader(sources.Indexed(4, sample), 2, workers=2, start={start!r}) as loader:
            batches = iter(loader)
            batch = next(batches)
            print(type(batch) is Record, type(batch.pair) is Pair, type(batch.pair.right[0]) is Token)
            place = "after"
            print(Token().where())
            try:
                next(batches)
            except stoker.SampleError as error:
                print(type(error.__cause__) is Broken)
    """)
    assert run.output().split() == ["True", "True", "True", "after", "True"]


arrays = st.builds(
    lambda shape, dtypes: lambda i: np.full(shape, i).astype(dtypes[i // 5 % len(dtypes)]),
    st.lists(st.integers(0, 3), max_size=3),
    st.lists(st.sampled_from(["u1", "i4", "f2", "f8"]), min_size=1, max_size=2),
)
sample_functions = st.recursive(
    arrays | st.sampled_from([int, float, str, bool]),
    lambda inner: st.builds(
        lambda join, parts: lambda i: join([part(i) for part in parts]),
        st.sampled_from([list, tuple, lambda values: dict(enumerate(values))]),
        st.lists(inner, max_size=3),
    ),
    max_leaves=6,
)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(sample_functions, st.integers(1, 40))
def test_any_nesting_matches_a_plain_collate(sample, batch_size):
    source = Indexed(90, sample)
    with stoker.Loader(source, batch_size, workers=2, prefetch=2) as loader:
        assert_same(list(loader), batches_of(source, batch_size))
