"""Where data would vanish, the loader says so by name."""

import itertools
import shutil

import pytest
from oracle import flat, warnings_in
from sources import Indexed
from workers import TOKEN, Worker, address_of

import stoker


def numbers():
    yield from range(4)


def test_one_stream_for_two_ranks_is_not_told_to_be_uneven(load):
    with pytest.raises(ValueError, match="leaves a rank without a stream") as raised:
        load(numbers, shard=(0, 2))
    assert "even=False" not in str(raised.value)


@pytest.mark.parametrize("source", [numbers, stoker.Factory(lambda: numbers)], ids=["plain", "factory"])
@pytest.mark.parametrize("rank", [0, 1])
def test_and_if_it_is_uneven_each_rank_is_warned(load, caplog, rank, source):
    assert flat(load(source, shard=(rank, 2), even=False)) == [[0, 1, 2, 3], []][rank]
    (warning,) = warnings_in(caplog)
    assert "leaves a rank without a stream" in warning


@pytest.mark.everywhere
@pytest.mark.parametrize(
    "source",
    [stoker.Factory("glob:glob", ("no/such/*.jpg",)), stoker.Streams(lambda *_: iter(()), 3)],
    ids=["indexed", "streams"],
)
def test_an_empty_source_is_warned_of_once(load, caplog, transport, source):
    loader = load(source)
    assert list(loader) == list(loader) == []
    (warning,) = [text for text in warnings_in(caplog) if "has no batch" in text]
    assert ("mount" in warning) == (transport != "embedded")


def test_so_is_an_epoch_that_drop_last_empties_but_not_a_rank_that_has_no_share(load, caplog):
    assert list(load(range(1), shard=(1, 2), even=False)) == []
    assert not warnings_in(caplog)
    assert list(load(range(3), 4, drop_last=True)) == []
    assert "drop_last drops all 3 samples" in caplog.text


@pytest.mark.long
def test_a_stream_that_is_empty_on_one_worker_names_it(closing, tmp_path, caplog):
    def read(index, count):
        import glob

        return glob.glob("*.data")

    workers = [closing(Worker(tmp_path, files=files)) for files in ({"a.data": ""}, {})]
    cluster = closing(stoker.connect(address_of(*workers), token=TOKEN))
    cluster.warm(source := stoker.Streams(read, 16))
    loader = closing(stoker.Loader(source, cluster=cluster))
    while len(list(loader)) == 16:
        pass
    assert f"a stream is empty on worker {workers[1].address}" in caplog.text


@pytest.mark.parametrize(
    ("options", "warned"),
    [({"shard": (0, 2)}, True), ({"shard": (0, 2), "even": False}, False), ({}, False)],
)
def test_a_skipped_batch_that_puts_ranks_out_of_step(load, caplog, options, warned):
    list(load(Indexed(8, lambda index: 1 // (index > 1)), 2, on_error="skip", **options))
    assert ('on_error="replace" keeps ranks in step' in caplog.text) == warned


@pytest.mark.long
@pytest.mark.parametrize("what", ["its own", "all"])
def test_a_worker_whose_temporary_folder_was_cleaned_goes_on(closing, tmp_path, caplog, what):
    caplog.set_level("INFO", "stoker")
    worker = closing(Worker(tmp_path))
    cluster = closing(stoker.connect(worker.address, token=TOKEN))
    for _ in range(2):
        with stoker.Loader(Indexed(2), cluster=cluster) as loader:
            assert flat(loader) == [0, 1]
        for folder in list(worker.temporary.iterdir()) if what == "its own" else [worker.temporary]:
            shutil.rmtree(folder)
    assert "its code has been removed" in caplog.text


@pytest.mark.parametrize("prefetch", [3, 50])
@pytest.mark.parametrize("streams", [0, 1, 5])
def test_waiting_for_prefetch_ends_when_memory_is_full(load, streams, prefetch):
    def rows(*_):
        return itertools.repeat(bytes(20_000), 12)

    source = stoker.Streams(rows, streams) if streams else Indexed(500, lambda _: bytes(20_000))
    loader = load(source, 8, prefetch=prefetch, memory=400_000)
    loader.block_till_ready_async_prefetch(timeout=15)
    assert loader.stats()["ready"] >= 1


def test_a_deep_resume_of_a_map_logs_its_progress_and_takes_ctrl_c(script, journal):
    run = script("""
        import itertools, logging, signal, stoker.reading.skipping
        stoker.reading.skipping._LOG_SECONDS = 0.05

        class Interrupting(logging.Handler):
            def emit(self, record):
                print(record.getMessage())
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                signal.setitimer(signal.ITIMER_REAL, 0.01)

        def make(keys):
            loader = stoker.Loader(stoker.Map(keys, int), workers=0)
            loader.load_state_dict(loader.state_dict() | {"position": 10**15, "step": 1})
            return loader

        assert next(iter(make(range(10**16)))) == 10**15
        logging.getLogger("stoker").addHandler(Interrupting())
        try:
            next(iter(make(itertools.count())))
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert "drawing its keys again to resume" in run.output() and run.output().endswith("interrupted")
