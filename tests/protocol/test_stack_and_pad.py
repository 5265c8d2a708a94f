"""`stoker.Stack` and `stoker.Pad`, and what the named collates say of the types that those take."""

import collections
import types

import numpy as np
import pytest
from oracle import warnings_in
from sources import Indexed

import stoker
from stoker_protocol import collate


class Tagged(np.ndarray):
    pass


def everyday(index):
    return collections.UserDict(
        image=np.full((2, 2), index, np.uint8).view(Tagged),
        ids=[index, 1, 2],
        boxes=[(index, 0.5), (1, 2)],
        meta=types.MappingProxyType({"pair": (index, 1), "name": f"n{index}"}),
    )


def plainly(value):
    if isinstance(value, dict):
        assert type(value) is dict
        return {key: plainly(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plainly, value))
    return (str(value.dtype), value.tolist()) if type(value) is np.ndarray else value


@pytest.mark.everywhere
@pytest.mark.parametrize("delay", [0, 0.002])
def test_stack_gives_arrays_in_place_and_on_the_slow_path_alike(load, workers, caplog, delay):
    batches = list(load(Indexed(40, everyday, delay), 2, collate=stoker.Stack(), workers=workers))
    assert len(batches) == 20 and not warnings_in(caplog)
    for first, batch in zip(range(0, 40, 2), batches, strict=True):
        rows = first, first + 1
        assert plainly(batch) == {
            "image": ("uint8", [[[row] * 2] * 2 for row in rows]),
            "ids": ("int64", [[row, 1, 2] for row in rows]),
            "boxes": ("float64", [[[row, 0.5], [1, 2]] for row in rows]),
            "meta": {"pair": (("int64", list(rows)), ("int64", [1, 1])), "name": [f"n{row}" for row in rows]},
        }
    assert batches[-1]["image"].base is batches[-1]["ids"].base


def test_samples_of_mixed_types_and_whole_batches(load):
    class Table(Indexed):
        def __getitems__(self, keys):
            return [self[key] for key in keys]

    def mixed(index):
        return [index, 0, 1] if index % 3 else np.array([index, 0, 1])

    for source in Indexed(60, mixed), Table(60, mixed):
        rows = np.concatenate(list(load(source, 4, collate=stoker.Stack())))
        assert rows.tolist() == [[index, 0, 1] for index in range(60)]


RAGGED = [[1, 2, 3], [], [4]]


@pytest.fixture(params=["compiled", "python"])
def either_loop(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(collate, "compiled", None)


@pytest.mark.usefixtures("either_loop")
@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({}, [[1, 2, 3], [0, 0, 0], [4, 0, 0]]),
        ({"value": -100}, [[1, 2, 3], [-100, -100, -100], [4, -100, -100]]),
        ({"side": "left"}, [[1, 2, 3], [0, 0, 0], [0, 0, 4]]),
        ({"side": "left", "value": 9, "multiple": 2}, [[9, 1, 2, 3], [9, 9, 9, 9], [9, 9, 9, 4]]),
        ({"multiple": 3}, [[1, 2, 3], [0, 0, 0], [4, 0, 0]]),
    ],
)
def test_pads_options(load, options, data):
    (padded,) = load(RAGGED, 3, collate=stoker.Pad(**options), workers=0)
    assert type(padded) is stoker.Padded
    assert plainly(padded) == (("int64", data), ("int64", [[3], [0], [1]]))
    masked = stoker.Pad(**options, mask=True)(RAGGED)
    assert masked.data.tolist() == data
    assert (
        masked.mask.dtype == bool
        and masked.mask.tolist() == (padded.data != options.get("value", 0)).tolist()
    )


@pytest.mark.usefixtures("either_loop")
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("shapes", [[(1, 2), (3, 2)], [(1, 3, 2), (2, 1, 4)]])
def test_more_axes(side, shapes):
    arrays = [np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape) for shape in shapes]
    data, _, mask = stoker.Pad(-1, side, 4, mask=True)(arrays)
    for array, row in zip(arrays, data, strict=True):
        gaps = np.subtract((4, *np.max(shapes, axis=0)[1:]), array.shape)
        widths = [(gap, 0) if side == "left" else (0, gap) for gap in gaps]
        assert np.array_equal(row, np.pad(array, widths, constant_values=-1))
    assert data.dtype == np.float32 and np.array_equal(mask, data != -1)


@pytest.mark.everywhere
def test_a_value_for_each_field(load):
    def sample(index):
        return collections.UserDict(
            ids=[5] * index, labels=[5] * index, boxes=[[0.5, 1]] * index, weight=index
        )

    (batch,) = load(Indexed(2, sample), 2, collate=stoker.Pad({"labels": -100, "boxes": np.nan}))
    assert batch["ids"].data.tolist() == [[0], [5]] and batch["labels"].data.tolist() == [[-100], [5]]
    assert np.array_equal(batch["boxes"].data, [[[np.nan, np.nan]], [[0.5, 1]]], equal_nan=True)
    assert batch["weight"].tolist() == [0, 1]


def test_large_integers_stay_whole():
    assert stoker.Stack()([[[2**63 + 1, 1]]]).tolist() == [[[2**63 + 1, 1]]]


@pytest.mark.parametrize(
    ("value", "message"),
    [({"lables": 1}, "field 'lables'"), (-100, "does not fit uint8"), (0.5, "does not fit")],
)
def test_a_value_that_would_be_lost_is_an_error(load, value, message):
    with pytest.raises(stoker.SampleError, match=message):
        list(load([{"labels": np.ones(2, np.uint8)}], collate=stoker.Pad(value), workers=0))


@pytest.mark.parametrize(
    "options", [{"value": "x"}, {"value": {"a": None}}, {"side": "up"}, {"multiple": 0}, {"mask": 2}]
)
def test_wrong_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        stoker.Pad(**options)


@pytest.mark.parametrize("how", ["stack", "pad"])
@pytest.mark.parametrize(
    ("sample", "words"),
    [
        (np.zeros(2).view(Tagged), "each Tagged comes back as it is"),
        (collections.UserDict(a=1), "each UserDict comes back as it is"),
        ({"ids": [1, 2, 3]}, "a list of numbers comes back transposed"),
    ],
)
def test_the_named_collates_keep_their_results_and_say_once_what_to_use(load, caplog, how, sample, words):
    loader = load([sample] * 8, 2, collate=how)
    batch, *_ = [*loader, *loader]
    assert type(batch["ids"] if type(sample) is dict else batch) is list
    (warning,) = warnings_in(caplog)
    assert words in warning and f"stoker.{how.title()}()" in warning


def test_they_say_nothing_of_pairs_strings_and_other_objects(load, caplog):
    list(load([([1, 2.0], (1, 2, 3), ["a", "b", "c"], None, range(3))] * 4, 2))
    assert not warnings_in(caplog)
