"""Sources, samplers and keys that keep state of their own must still give every sample once."""

import collections
import dataclasses
import os
import random
import tempfile

import numpy as np
import pytest
import torch
from oracle import flat, lists

import stoker

SPLIT = "train"


class Reshuffled:
    def __init__(self, kind):
        self.order = kind(range(64))

    def set_epoch(self, epoch):
        self.mix(np.random.default_rng(epoch))

    def mix(self, generator):
        generator.shuffle(self.order)

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        return int(self.order[index])


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.parametrize("wrap", [lambda source: source, lambda s: torch.utils.data.Subset(s, range(64))])
def test_a_set_epoch_that_shuffles_in_place_gives_each_epoch_one_order(load, workers, kind, wrap):
    loader = load(wrap(Reshuffled(kind)), 16, workers=workers)
    for epoch in (0, 1, 2, 7, 3):
        expected = Reshuffled(kind)
        expected.set_epoch(epoch)
        loader.set_epoch(epoch)
        assert flat(loader) == list(expected.order)


def test_a_set_epoch_that_changes_the_length_is_an_error(load):
    class Growing(Reshuffled):
        def set_epoch(self, epoch):
            self.order = list(range(64 + epoch))

    loader = load(Growing(list), 16)
    assert len(flat(loader)) == 64
    with pytest.raises(stoker.SampleError, match="length from 64 to 65"):
        flat(loader)


class Lines:
    def __init__(self, path):
        self.file = open(path)  # noqa: SIM115

    def __iter__(self):
        self.file.seek(0)
        return map(int, iter(self.file.readline, ""))


def test_loaders_that_share_an_iterable_do_not_share_its_position(load, tmp_path):
    (tmp_path / "lines").write_text("".join(f"{number}\n" for number in range(3000)))
    loaders = [load(stoker.Factory(Lines, (tmp_path / "lines",)), 10, workers=1) for _ in range(3)]
    for batches in zip(*zip(*loaders, strict=True), strict=True):
        assert flat(batches) == list(range(3000))


class OfSplit(list):
    def __init__(self):
        super().__init__([SPLIT, os.environ["STOKER_TEST_PART"]])


def test_an_equal_factory_is_built_again_when_what_it_reads_has_changed(load, monkeypatch):
    for split, part in (("train", "a"), ("validation", "a"), ("validation", "b")):
        monkeypatch.setitem(globals(), "SPLIT", split)
        monkeypatch.setenv("STOKER_TEST_PART", part)
        assert list(load(stoker.Factory(OfSplit), 2)) == [[split, part]]


def test_streams_that_shuffle_one_list_and_take_a_share_cover_it(load, workers):
    generator = random.Random(0)

    def share(index, count):
        files = list(range(40))
        generator.shuffle(files)
        yield from files[index::count]

    loader = load(stoker.Streams(share, 4), 3, workers=workers)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(40))
    assert first != second


def test_a_sampler_s_epoch_is_restored_and_another_order_is_refused(load):
    def loader_for(world):
        sampler = torch.utils.data.DistributedSampler(range(80), num_replicas=world, rank=0)
        return load(range(80), 4, sampler=sampler)

    loader = loader_for(2)
    loader.set_epoch(3)
    batches = iter(loader)
    next(batches)
    state, resumed, wider = loader.state_dict(), loader_for(2), loader_for(4)
    resumed.load_state_dict(state)
    assert lists(resumed) == lists(batches)
    wider.load_state_dict(state)
    with pytest.raises(stoker.StateError, match="do not repeat the order"):
        next(iter(wider))


def test_an_interrupt_inside_a_sampler_ends_in_an_error_and_loses_nothing(load):
    interrupts = [KeyboardInterrupt]

    class Sampler:
        def __iter__(self):
            for key in range(40):
                if key == 22 and interrupts:
                    raise interrupts.pop()
                yield key

    loader, seen = load(range(40), 4, sampler=Sampler(), prefetch=1), []
    batches = iter(loader)
    for error in (KeyboardInterrupt, stoker.StokerError):
        with pytest.raises(error):
            for batch in batches:
                seen += batch.tolist()
    loader.load_state_dict(loader.state_dict())
    assert seen + flat(loader) == list(range(40))


def test_keys_of_classes_that_the_workers_lack_and_keys_that_are_reused(load, start):
    def keys():
        made_late = collections.namedtuple("Row", "number")
        record = dataclasses.make_dataclass("Record", ["number"])(0)
        for record.number in range(0, 8, 2):
            yield record
            yield made_late(record.number + 1)

    assert flat(load(stoker.Map(keys, lambda key: key.number), 4, start=start)) == list(range(8))


def test_worker_init_runs_on_the_restored_source(load, workers):
    class Restored:
        def __setstate__(self, state):
            self.__dict__.update(state)

        def connect(self):
            self.base = 10

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.base + index

    source = Restored()
    source.base = 0
    assert flat(load(source, 3, workers=workers, worker_init=source.connect)) == [10, 11, 12]


def test_a_held_file_that_can_be_written_has_an_offset_in_each_executor(load, journal):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes(range(8)))

        def read(index):
            file.seek(index)
            journal.meet("sought", 2)
            return file.read(1)[0]

        assert flat(load(stoker.Map([1, 6], read), 2, prefetch=1)) == [1, 6]


def test_a_subset_is_spread_within_a_batch(load, journal):
    class Meeting:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            journal.meet("together", 4)
            return index

    assert flat(load(torch.utils.data.Subset(Meeting(), [3, 2, 1, 0]), 4, workers=4)) == [3, 2, 1, 0]


@pytest.mark.parametrize("streamed", [False, True])
def test_memory_holds_when_samples_grow_all_at_once(load, streamed):
    def sample(index):
        return np.full(10 if index < 300 else 4 << 20, index % 251, np.uint8)

    source = (sample(index) for index in range(360)) if streamed else stoker.Map(range(360), sample)
    loader, most = load(source, None, memory=16 << 20), 0
    for index, item in enumerate(loader):
        assert np.array_equal(item, sample(index))
        most = max(most, loader.stats()["ring_bytes"])
    assert 4 << 20 < most < 28 << 20
