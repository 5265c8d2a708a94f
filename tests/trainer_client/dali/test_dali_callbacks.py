"""Sources written for DALI's parallel external source give the same samples in DALI and through Stoker."""

from pathlib import Path

import numpy as np
import pytest
from coordination import wait_until
from dali_pipelines import dali, epoch_of, pipeline_of

import stoker

BATCH_SIZE = 3


def exactly(output):
    return [(array.dtype.str, array.shape, array.tobytes()) for array in map(np.asarray, output)]


def epochs(pipeline, count=3):
    return [epoch_of(pipeline, exactly) for _ in range(count)]


def parallel(source, batch=False, **options):
    operator, settings = dali().fn.external_source, {"py_num_workers": 1 if "cycle" in options else 2}
    return pipeline_of(source, BATCH_SIZE, settings, operator=operator, parallel=True, batch=batch, **options)


def assert_same(theirs, loader, batches, **options):
    expected = epochs(theirs)
    assert [len(epoch) for epoch in expected] == batches
    assert epochs(pipeline_of(loader, BATCH_SIZE, **options)) == expected


def fields(info):
    if info.idx_in_epoch >= 10:
        raise StopIteration
    return np.array([info.idx_in_epoch, info.idx_in_batch, info.iteration, info.epoch_idx])


def ragged(index):
    return np.arange(2 * (index % 4 + 1), dtype=np.float32).reshape(-1, 2) + index


class Sharded:
    def __init__(self, shard):
        self.shard = shard

    def __call__(self, info):
        if info.iteration >= 2:
            raise StopIteration
        index = np.random.default_rng(info.epoch_idx).permutation(12)[6 * self.shard + info.idx_in_epoch]
        return ragged(index), np.int32([index])


def whole(info):
    """Short in the end, and as long as its epoch says."""
    if info.iteration > info.epoch_idx + 1:
        raise StopIteration
    numbers = range(3 * info.iteration, 3 * info.iteration + (2 if info.iteration > info.epoch_idx else 3))
    return [ragged(number) for number in numbers], np.uint8([[number, info.epoch_idx] for number in numbers])


def generate():
    for start in (0, 3, 6):
        numbers = range(start, min(start + 3, 8))
        yield [ragged(number) for number in numbers], np.array(numbers)


class Iterable:
    """As in DALI's tutorial, it rewinds in `__iter__`."""

    def __iter__(self):
        self.batches = list(generate())
        return self

    def __next__(self):
        if not self.batches:
            raise StopIteration
        return self.batches.pop(0)


def test_sample_info_is_the_same(load):
    assert_same(parallel(fields), load(stoker.Callback(fields), BATCH_SIZE, drop_last=True), [3, 3, 3])


def test_the_short_last_batch_that_dali_drops_is_delivered_unless_drop_last_is_set(load):
    theirs = epoch_of(parallel(fields))
    ours = epoch_of(pipeline_of(load(stoker.Callback(fields), BATCH_SIZE), BATCH_SIZE))
    assert ours == [*theirs, [[[9, 0, 3, 0]]]]


@pytest.mark.parametrize(("shard", "collate"), [(0, "list"), (1, "pad")])
def test_a_ragged_callback_that_shards_itself_is_not_sharded_again(load, shard, collate):
    loader = load(stoker.Callback(Sharded(shard)), BATCH_SIZE, collate=collate, shard=(shard, 2))
    assert_same(parallel(Sharded(shard), num_outputs=2), loader, [2, 2, 2], num_outputs=2)


@pytest.mark.parametrize("callback", [whole, lambda info: list(whole(info))], ids=["tuple", "list"])
def test_a_batch_callback_gives_the_same_batches(load, callback):
    theirs = parallel(callback, num_outputs=2, batch=True, batch_info=True)
    assert_same(theirs, load(stoker.Callback(callback, batch=True), None), [2, 3, 4], num_outputs=2)


def test_dali_passes_a_bare_iteration_without_batch_info(load):
    def count(iteration):
        if iteration >= 2:
            raise StopIteration
        return [np.array([iteration, row]) for row in range(BATCH_SIZE)]

    loader = load(stoker.Callback(lambda info: count(info.iteration), batch=True), None)
    assert_same(parallel(count, batch=True), loader, [2, 2, 2])


@pytest.mark.parametrize(("cycle", "batches"), [("raise", [3, 3, 3]), ("no", [3, 0, 0])])
@pytest.mark.parametrize("source", [generate, Iterable()], ids=["generator", "iterable"])
def test_iterables_give_the_same_batches_and_epochs(load, source, cycle, batches):
    options = {"num_outputs": 2, "cycle": cycle}
    assert_same(parallel(source, batch=True, **options), load(source, None), batches, **options)


def test_a_quiet_cycle_is_the_same(load):
    options = {"num_outputs": 2, "cycle": "quiet"}
    theirs, ours = parallel(generate, batch=True, **options), pipeline_of(load(generate, None), 3, **options)
    for _ in range(8):
        assert list(map(exactly, ours.run())) == list(map(exactly, theirs.run()))


def test_both_call_past_the_end_and_only_the_first_stop_counts(load, journal):
    def callback(event):
        def sample(info):
            if info.idx_in_epoch == 3:  # on one worker, until the other has gone past the end
                wait_until(lambda: journal.count(event), "a call past the end")
            if info.idx_in_epoch in (6, 7, 8) or info.idx_in_epoch >= 12:
                journal.note(event)
                raise StopIteration
            return np.array(info.idx_in_epoch)

        return sample

    loader = load(stoker.Callback(callback("stoker")), BATCH_SIZE, prefetch=16)
    assert_same(parallel(callback("dali"), prefetch_queue_depth=4), loader, [2, 2, 2])


@pytest.mark.long
def test_set_up_in_setstate_runs_in_each_of_dalis_workers_and_once_in_stoker(script):
    code = f"""
        sys.path.append({str(Path(__file__).parents[3] / "examples")!r})
        import pickle
        from dali_callback import ShardedCallback
        from dali_pipelines import dali, epoch_of, pipeline_of

        if __name__ == "__main__":
            callback = ShardedCallback(24, 4, 1, 2)
            settings = dict(py_num_workers=2, py_start_method="spawn", py_callback_pickler=pickle)
            operator = dali().fn.external_source
            options = dict(parallel=True, batch=False, num_outputs=2)
            pipeline = pipeline_of(callback, 4, settings, operator=operator, **options)
            expected = [epoch_of(pipeline) for _ in range(2)]
            assert len(expected[0]) == 3 and expected[0] != expected[1]
            for start in ("fork", "spawn"):
                print("stoker", flush=True)
                with stoker.Loader(stoker.Callback(callback), 4, workers=2, start=start) as loader:
                    pipeline = pipeline_of(loader, 4, num_outputs=2)
                    assert [epoch_of(pipeline) for _ in range(2)] == expected
    """
    assert [part.count("set-up ran") for part in script(code).output().split("stoker")] == [2, 1, 1]
