"""Epochs and saved states of a loader that feeds a DALI pipeline."""

import logging

import pytest
from dali_pipelines import Indices, dali, epoch_of, first_outputs, pipeline_of, take

import stoker


def indices(epoch, *ranges):
    return [[[epoch, index] for index in range(*bounds)] for bounds in ranges]


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_reset_begins_the_next_epoch(load, depth):
    loader = load(Indices(5), 2)
    pipeline = pipeline_of(loader, 2, {"prefetch_queue_depth": depth})
    for epoch in range(3):
        assert first_outputs(take(pipeline, 3)) == indices(epoch, (0, 2), (2, 4), (4, 5))
        for _ in range(2):
            with pytest.raises(StopIteration):
                pipeline.run()
        assert loader.epoch == epoch
        pipeline.reset()


@pytest.mark.parametrize("cycle", ["quiet", True])
def test_a_quiet_cycle_runs_through_epochs(load, cycle):
    pipeline = pipeline_of(load(Indices(3), 2, workers=0), 2, cycle=cycle)
    assert first_outputs(take(pipeline, 6)) == [b for e in range(3) for b in indices(e, (0, 2), (2, 3))]


@pytest.mark.parametrize("cycle", ["no", False])
def test_without_a_cycle_there_is_one_epoch(load, cycle):
    pipeline = pipeline_of(load(Indices(3), 2, workers=0), 2, cycle=cycle)
    assert [len(epoch_of(pipeline)) for _ in range(3)] == [2, 0, 0]


@pytest.mark.parametrize("cycle", ["raise", "quiet"])
def test_an_empty_source_stops_at_once(load, cycle):
    assert epoch_of(pipeline_of(load([], 2, workers=0), 2, cycle=cycle)) == []


def test_set_epoch_chooses_what_follows_a_reset(load):
    loader = load(Indices(2), 2, workers=0)
    pipeline = pipeline_of(loader, 2)
    for epoch in (7, 3):
        loader.set_epoch(epoch)
        assert first_outputs(epoch_of(pipeline)) == indices(epoch, (0, 2))


def test_the_shorter_of_two_loaders_ends_the_epoch_of_both(load):
    short, long = load(Indices(4), 2, workers=0), load(Indices(9), 2, workers=0)
    with dali().Pipeline(2, 1, None) as pipeline:
        pipeline.set_outputs(stoker.dali.external_source(short), stoker.dali.external_source(long))
    for epoch in range(2):
        assert take(pipeline, 1) == [indices(epoch, (0, 2)) * 2]
        assert take(pipeline, 1) == [indices(epoch, (2, 4)) * 2]
        assert stoker.dali.state_dict(long, pipeline)["step"] == 2
        assert epoch_of(pipeline) == []


def test_a_loader_that_feeds_two_sources_is_an_error_and_not_a_short_epoch(load):
    loader = load(Indices(8), 2, workers=0)
    with dali().Pipeline(2, 1, None) as pipeline:
        pipeline.set_outputs(*(stoker.dali.external_source(loader) for _ in range(2)))
    with pytest.raises(stoker.StokerError, match="iterated elsewhere"):
        pipeline.run()


@pytest.mark.parametrize("auto_reset", [False, True])
def test_dalis_torch_iterator_gives_whole_epochs(load, auto_reset):
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    iterator = DALIGenericIterator(pipeline_of(load(Indices(5), 2), 2), ["x"], auto_reset=auto_reset)
    for epoch in range(3):
        assert [each["x"].tolist() for (each,) in iterator] == indices(epoch, (0, 2), (2, 4), (4, 5))


@pytest.mark.parametrize("cycle", ["raise", "quiet"])
@pytest.mark.parametrize("source", [Indices(5), Indices(5).callback()], ids=["indexed", "callback"])
def test_the_state_leaves_out_what_the_pipeline_has_prefetched(load, source, cycle):
    def run(loader, steps):
        pipeline = pipeline_of(loader, 2, {"prefetch_queue_depth": 3}, cycle=cycle)
        for _ in range(steps):
            state = stoker.dali.state_dict(loader, pipeline)
            try:
                batch = take(pipeline, 1)
            except StopIteration:
                pipeline.reset()
                batch = take(pipeline, 1)
            yield state, batch

    states, batches = zip(*run(load(source, 2, workers=0), 10), strict=True)
    for step in range(7):
        resumed = load(source, 2, workers=0)
        resumed.load_state_dict(states[step])
        assert tuple(batch for _, batch in run(resumed, 4)) == batches[step : step + 4]


def test_the_loaders_own_state_counts_what_dali_has_prefetched(load):
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    for start, ahead in ((lambda pipeline: pipeline.run, 2), (lambda p: DALIGenericIterator(p, "x").next, 3)):
        loader = load(Indices(40), 2, workers=0)
        pipeline = pipeline_of(loader, 2, {"prefetch_queue_depth": 3})
        step = start(pipeline)
        for _ in range(4):
            step()
        assert loader.state_dict()["step"] == 4 + ahead
        assert stoker.dali.state_dict(loader, pipeline)["step"] == 4
    with pytest.raises(ValueError, match="does not feed this pipeline"):
        stoker.dali.state_dict(load(range(3), workers=0), pipeline)


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("cycle", ["raise", "quiet"])
def test_dalis_own_checkpoint_resumes_the_loader(load, caplog, cycle, with_state):
    def build(loader, **settings):
        with dali().Pipeline(2, 1, None, seed=1, enable_checkpointing=True, **settings) as pipeline:
            noise = dali().fn.random.uniform()
            pipeline.set_outputs(stoker.dali.external_source(loader, cycle=cycle), noise)
        return pipeline

    loader, resumed = (load(Indices(10), 2, workers=0) for _ in range(2))
    pipeline = build(loader)
    take(pipeline, 5) if cycle == "quiet" else epoch_of(pipeline)
    take(pipeline, 2)
    if with_state:
        resumed.load_state_dict(stoker.dali.state_dict(loader, pipeline))
    with caplog.at_level(logging.WARNING, "stoker"):
        rest = take(build(resumed, checkpoint=pipeline.checkpoint()), 3)
    assert rest == take(pipeline, 3)
    assert first_outputs(rest) == indices(1, (4, 6), (6, 8), (8, 10))
    assert ("skipping" in caplog.text) != with_state
