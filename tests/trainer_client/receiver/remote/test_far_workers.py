"""A real worker behind a proxy that delays each packet."""

import itertools
import time

import pytest
from benchmarks.rows import _delay
from oracle import lists
from sources import Indexed, dying_once

import stoker


@pytest.fixture
def far(pod, closing):
    closing(_delay.proxy([pod.port, pod.listening["data_port"]], 0.04))
    return closing(stoker.connect(f"tcp://{_delay.HOST}:{pod.port}"))


def test_a_far_stream_is_read_on_without_a_round_trip_for_each_batch(far, load):
    def stream():
        while True:
            time.sleep(0.002)
            yield time.monotonic()

    made = list(itertools.islice(load(stream, None, cluster=far), 60))
    assert min(later - earlier for earlier, later in itertools.pairwise(made)) < 0.04


def test_far_streams_give_the_same_batches_and_state_though_an_executor_dies(far, load, journal):
    def source(sample):
        def stream(index, count):
            return ((sample(100 * index + at), stoker.rng().integers(1 << 30)) for at in range(45))

        return stoker.Streams(stream, 2)

    def read(loader):
        batches = iter(loader)
        head = [lists(batch) for batch in itertools.islice(batches, 30)]
        return head, loader.state_dict(), [lists(batch) for batch in batches]

    assert read(load(source(dying_once(journal, 20)), 2, cluster=far)) == read(
        load(source(int), 2, workers=0)
    )


@pytest.mark.long
def test_far_streams_with_large_states_survive_a_death_and_an_error_between_saves(far, load, journal):
    class Large:
        def __init__(self, sample):
            self.sample, self.at = sample, 0

        def __iter__(self):
            while self.at < 90:
                self.at += 1
                yield self.sample(self.at), stoker.rng().integers(1 << 30)

        def state_dict(self):
            return self.at, "x" * 10_000

        def load_state_dict(self, state):
            self.at = state[0]

    def troubled(at):
        if at == 61 and journal.first_time("reset"):
            raise ConnectionError
        return dying_once(journal, 37)(at)

    def read(sample, **place):
        source = stoker.Streams(lambda *_: Large(sample), 1, resume="state", save_every=7, retries=1)
        first, second = load(source, 2, **place), load(source, 2, **place)
        head = [lists(batch) for batch in itertools.islice(first, 40)]
        second.load_state_dict(first.state_dict())
        return head + [lists(batch) for batch in second]

    assert read(troubled, cluster=far) == read(int, workers=0)


def test_a_round_trip_that_prefetch_cannot_cover_is_named(far, load):
    loader = load(Indexed(1000, delay=0.001), 2, cluster=far, prefetch=1)
    assert len(list(itertools.islice(loader, 20))) == 20
    assert loader.stats()["limit"] == "network"


def test_reads_that_were_sent_ahead_stop_when_items_outgrow_the_memory(far, load):
    def stream():
        yield from (bytes(8 if at < 300 else 1 << 20) for at in range(1000))

    loader = load(stream, None, cluster=far, memory=8 << 20)
    assert len(list(itertools.islice(loader, 301))) == 301
    time.sleep(1)  # for what must not happen
    assert loader.stats()["ring_bytes"] <= 12 << 20
