"""`stoker.dali`, feeding real pipelines on the CPU."""

import dataclasses
import io
import weakref
from itertools import chain
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from dali_pipelines import dali, epoch_of, first_outputs, pipeline_of, rows, take

import stoker


class Pair(NamedTuple):
    image: np.ndarray
    label: int


@dataclasses.dataclass
class Record:
    image: np.ndarray
    label: int


def image(index):
    return np.full((2, 3), index, np.uint8)


def ragged(index):
    return np.arange((index + 1) * (3 - index % 3), dtype=np.int16).reshape(index + 1, -1)


@pytest.mark.parametrize("collate", ["stack", "pad", "list"])
@pytest.mark.parametrize(
    "make",
    [
        lambda image, label: (image, label),
        lambda image, label: [image, label],
        lambda image, label: {"z": image, "a": label},
        lambda image, label: {"inputs": [image], "meta": {"label": label}},
        Pair,
        Record,
    ],
    ids=["tuple", "list", "dict", "nested", "namedtuple", "dataclass"],
)
def test_each_leaf_is_an_output_and_the_last_batch_is_short(load, make, collate):
    loader = load([make(image(index), index) for index in range(5)], 2, collate=collate, workers=0)
    assert epoch_of(pipeline_of(loader, 2, num_outputs=2)) == [
        [[image(index).tolist() for index in batch], batch] for batch in ([0, 1], [2, 3], [4])
    ]


def test_outputs_are_chosen_by_name(load):
    samples = [{"path": f"{n}.jpg", "meta": Pair(image(n), n), "crops": [ragged(n), -n]} for n in range(2)]
    loader = load(samples, 2, collate="pad")
    names = ("meta.label", "crops.1", "crops.0", "crops.0.shapes", "crops.0.data")
    ((labels, negated, crops, shapes, padded),) = epoch_of(pipeline_of(loader, 2, outputs=names))
    assert (labels, negated, shapes) == ([0, 1], [0, -1], [[1, 3], [2, 2]])
    assert crops == [[[0, 1, 2]], [[0, 1], [2, 3]]]
    assert padded == [[[0, 1, 2], [0, 0, 0]], [[0, 1, 0], [2, 3, 0]]]


@pytest.mark.parametrize("collate", ["list", "pad", list], ids=["list", "pad", "function"])
def test_ragged_samples_keep_their_shapes(load, collate):
    loader = load([ragged(index) for index in range(5)], 3, collate=collate)
    samples = [sample for (batch,) in epoch_of(pipeline_of(loader, 3)) for sample in batch]
    assert samples == [ragged(index).tolist() for index in range(5)]


@pytest.mark.everywhere
def test_encoded_images_reach_dalis_decoder(load):
    from PIL import Image

    pixels = [np.random.default_rng(n).integers(256, size=(90 + n, 80, 3), dtype=np.uint8) for n in range(5)]
    files = [io.BytesIO() for _ in pixels]
    for array, file in zip(pixels, files, strict=True):
        Image.fromarray(array).save(file, "PNG")
    loader = load([(file.getvalue(), label) for label, file in enumerate(files)], 2)

    @dali().pipeline_def(batch_size=2, num_threads=1, device_id=None)
    def decode():
        encoded, labels = stoker.dali.external_source(loader, 2)
        return dali().fn.flip(dali().fn.decoders.image(encoded)), labels

    images, labels = (list(chain(*output)) for output in zip(*epoch_of(decode()), strict=True))
    assert images == [array[:, ::-1].tolist() for array in pixels]
    assert labels == list(range(5))


@pytest.mark.parametrize(
    ("batch", "dtype"),
    [
        (np.arange(6, dtype=">i4").reshape(2, 3), np.int32),
        ([np.arange(6, dtype=np.float16).reshape(2, 3).T] * 2, np.float16),
        ([1, 2.5], np.float64),
        ([np.ones(2, np.uint8), -np.ones(3, np.int16)], np.int16),
        ([True, False], bool),
    ],
    ids=["big-endian", "strided", "numbers", "dtypes", "bools"],
)
def test_what_dali_would_misread_or_refuse_is_converted(load, batch, dtype):
    (output,) = pipeline_of(load([batch], None, workers=0), 2).run()
    assert rows(output) == [np.asarray(sample).tolist() for sample in batch]
    assert np.asarray(output[0]).dtype == dtype


@pytest.mark.parametrize(
    ("batch", "options", "complaint"),
    [
        ((np.ones(2), np.ones(2)), {}, r"holds \['0', '1'\], and num_outputs is None. Pass num_outputs=2"),
        (np.ones((2, 2)), {"num_outputs": 2}, "holds one array or list, and num_outputs is 2"),
        ({"x": np.ones(2)}, {"outputs": ["y"]}, r"outputs names 'y', but it holds \['x'\]"),
        ({"path": ["a", "b"]}, {}, "output 'path' holds a str. Encode it as bytes"),
        ([None, None], {}, "holds a NoneType"),
        (np.ones(2, np.complex64), {}, "has dtype complex64"),
        (np.ones(2, ml_dtypes.bfloat16), {}, "has dtype bfloat16"),
        ([2**70, 1], {}, "has dtype object"),
        ([np.ones(2), np.ones((2, 2))], {}, "samples of 1 and of 2 dimensions"),
        ((np.ones(2), np.ones(1)), {"num_outputs": 2}, "output '1' has 1 samples, but its output '0' has 2"),
        (np.ones(3), {}, "it has 3 samples, and the pipeline's batch_size is 2"),
        (np.ones(0), {}, "has no samples"),
        (7, {}, "is a single int"),
    ],
)
def test_a_batch_that_cannot_be_fed_says_why(load, batch, options, complaint):
    pipeline = pipeline_of(load([batch], None, workers=0, name="odd"), 2, **options)
    with pytest.raises(stoker.StokerError, match=f"loader 'odd' gave a batch that DALI cannot .*{complaint}"):
        pipeline.run()


def test_a_list_of_samples_is_not_taken_for_as_many_outputs(load):
    loader = load([ragged(index) for index in range(3)], 2, collate="list", workers=0)
    assert epoch_of(pipeline_of(loader, 2, num_outputs=1))[-1] == [[ragged(2).tolist()]]
    with pytest.raises(stoker.StokerError, match="holds one array or list, and num_outputs is 2"):
        pipeline_of(loader, 2, num_outputs=2).run()


def test_a_list_of_stacked_leaves_is_not_taken_for_a_list_of_samples(load):
    pipeline = pipeline_of(load([[image(0), image(1)]] * 2, 2, workers=0), 2)
    with pytest.raises(stoker.StokerError, match="Pass num_outputs=2"):
        pipeline.run()


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"parallel": True}, TypeError, r"takes no parallel: .*Loader\(workers="),
        ({"batch": False}, TypeError, "takes no batch: "),
        ({"cycle": "forever"}, ValueError, "cycle must be one of"),
        ({"device": "cuda"}, ValueError, "device must be one of 'cpu', 'gpu'"),
        ({"num_outputs": 0}, ValueError, "num_outputs must be at least 1"),
        ({"outputs": "image"}, TypeError, "outputs must be a tuple"),
        ({"outputs": ["a"], "num_outputs": 2}, ValueError, "num_outputs=2 conflicts"),
        ({"no_copy": "no"}, TypeError, "no_copy must be True or False"),
    ],
)
def test_wrong_arguments_are_refused_by_name(load, options, error, complaint):
    with pytest.raises(error, match=complaint):
        pipeline_of(load(range(4), 2, workers=0), 2, **options)


def test_it_takes_a_loader_and_belongs_in_a_pipeline(load):
    with pytest.raises(TypeError, match=r"must be a stoker.Loader.*stoker.Callback"):
        pipeline_of(lambda info: 0, 2)
    with pytest.raises(ValueError, match="has to='torch', but DALI reads its batches on the host"):
        pipeline_of(load(range(4), 2, workers=0, to="torch"), 2)
    with pytest.raises(RuntimeError, match="in a @pipeline_def"):
        stoker.dali.external_source(load(range(4), 2, workers=0))


def test_dalis_own_arguments_are_passed_on(load):
    loader, types = load([(image(n), n) for n in range(2)], 2, workers=0), dali().types
    declared = {"num_outputs": 2, "layout": ["HW"], "ndim": [2, 0]}
    images, labels = pipeline_of(loader, 2, dtype=[types.UINT8, types.INT64], **declared).run()
    assert (images.layout(), labels.layout()) == ("HW", "")
    with pytest.raises(RuntimeError, match="expected data of type int32"):
        pipeline_of(loader, 2, dtype=[types.UINT8, types.INT32], **declared).run()
    with pytest.raises(RuntimeError, match="Cannot use `feed_input` on the external source 'numbers'"):
        pipeline_of(load(range(2), 2, workers=0), 2, name="numbers").feed_input("numbers", np.ones(2))
    with dali().Pipeline(2, 1, None):
        assert stoker.dali.external_source(loader, device="gpu").device == "gpu"


def test_it_works_under_conditionals(load):
    @dali().pipeline_def(batch_size=2, num_threads=1, device_id=None, enable_conditionals=True)
    def negate_odd(loader):
        numbers = stoker.dali.external_source(loader)
        if numbers & 1:
            numbers = numbers * -1
        return numbers

    assert first_outputs(epoch_of(negate_odd(load(range(4), 2, workers=0)))) == [[0, -1], [2, -3]]


def test_it_works_in_debug_mode(load):
    define = dali().pipeline.experimental.pipeline_def(
        batch_size=2, num_threads=1, device_id=None, debug=True
    )
    pipeline = define(lambda loader: stoker.dali.external_source(loader))(load(range(4), 2, workers=0))
    pipeline.build()
    assert first_outputs(take(pipeline, 2)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("bad", [0, 4])
def test_a_sample_error_reaches_the_user_who_can_go_on(load, bad):
    pipeline, errors, batches = (
        pipeline_of(load(stoker.Map(range(8), lambda n: 1 // (n - bad) * 0 + n), 2), 2),
        [],
        [],
    )
    with pytest.raises(StopIteration):
        for _ in range(9):
            try:
                batches += first_outputs(take(pipeline, 1))
            except stoker.SampleError as error:
                errors.append((error.index, type(error.__cause__)))
    assert errors == [(bad, ZeroDivisionError)]
    assert batches == [[n, n + 1] for n in range(0, 8, 2) if n != bad]


def test_a_failed_set_up_and_a_closed_loader_reach_the_user(load):
    loader = load(stoker.Factory(lambda: 1 // 0), 2)
    pipeline = pipeline_of(loader, 2)
    with pytest.raises(stoker.SourceError, match="ZeroDivisionError"):
        pipeline.run()
    loader.close()
    with pytest.raises(stoker.StokerError, match="closed"):
        pipeline.run()


@pytest.mark.parametrize("dynamic", [True, False], ids=["dynamic", "legacy"])
@pytest.mark.parametrize("no_copy", [None, False])
def test_a_slot_is_not_reused_while_dali_reads_it(load, dynamic, no_copy):
    loader = load(stoker.Map(range(120), lambda index: np.full(20_000, index, np.int32)), 2, prefetch=1)
    with dali().Pipeline(2, 1, None, prefetch_queue_depth=6, exec_dynamic=dynamic) as pipeline:
        batch = stoker.dali.external_source(loader, no_copy=no_copy)
        pipeline.set_outputs(batch, dali().fn.reshape(batch, shape=[2, -1]))
    kept = []
    for step in range(60):
        kept = [*(kept if dynamic else ()), (step, pipeline.run())]  # the legacy executor reuses its outputs
        for number, outputs in (kept[0], kept[-1]):
            for output in outputs:
                assert [np.unique(row).tolist() for row in output.as_array()] == [
                    [2 * number],
                    [2 * number + 1],
                ]


@pytest.mark.parametrize(("no_copy", "held"), [(None, True), (False, False)])
def test_dali_holds_a_batch_exactly_until_it_has_read_it(load, monkeypatch, no_copy, held):
    loader, slots = load(stoker.Map(range(40), lambda index: np.full(20_000, index)), 2), []
    leases = type(loader._reader._feed.leases)
    take_slot = leases.take

    def watch(*arguments, **options):
        slots.append(weakref.ref(memory := take_slot(*arguments, **options)))
        return memory

    monkeypatch.setattr(leases, "take", watch)
    pipeline = pipeline_of(loader, 2, {"exec_dynamic": False}, no_copy=no_copy)
    for _ in range(15):
        pipeline.run()
    assert (slots[-1]() is not None) == held
    assert not any(slot() is not None for slot in slots[:10])


def test_only_stoker_dali_imports_dali_and_says_so_if_it_is_missing(script):
    code = """
        assert "nvidia.dali" not in sys.modules
        sys.modules["nvidia.dali"] = None
        try:
            import stoker.dali
        except ImportError as error:
            print(error)
    """
    assert "stoker.dali needs NVIDIA DALI: pip install" in script(code).output()
