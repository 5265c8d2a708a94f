"""Set-up runs once, on a snapshot, and is shared where jobs are equal."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from oracle import chunks, flat, lists
from processes import receivers
from sources import SLOW, Indexed, SetUpWhenUnpickled, Watched, dying_once, set_up

import stoker


def templates(loader):
    return set(flat(parents for _, parents in loader))


def test_set_up_runs_once_in_a_process_that_runs_no_sample(load, journal, start):
    loader = load(stoker.Factory(set_up, (journal, 40)), 4, workers=3, start=start)
    executors = {pid for _ in range(3) for pids, _ in loader for pid in pids}
    (template,) = journal.values("set-up")
    assert template not in {os.getpid(), *executors}
    assert templates(loader) == {template}


def test_set_up_is_not_repeated_for_an_executor_that_replaces_another(load, journal, start):
    def build():
        journal.note("set-up")
        return Indexed(20, dying_once(journal, 3, 12))

    assert flat(load(stoker.Factory(build), 4, start=start)) == list(range(20))
    assert journal.count("set-up") == 1


@pytest.mark.parametrize(("start", "pickles"), [("auto", 0), ("fork", 0), ("spawn", 1)])
def test_the_source_is_pickled_once_for_spawn_and_never_for_fork(load, journal, start, pickles):
    loader = load(Watched(20, journal), 4, workers=3, start=start)
    assert len(list(loader) + list(loader)) == 10
    assert journal.count("pickled") == pickles
    assert os.getpid() not in journal.values("pickled")
    assert loader.stats()["start"] == ("spawn" if pickles else "fork")


def test_large_arrays_in_a_spawned_source_arrive_intact_and_writable(load):
    table = np.arange(1 << 20).reshape(8, -1)

    def sample(index):
        table[index, 0] = -1
        return table[index].sum()

    expected = table[:, 1:].sum(1) - 1
    assert flat(load(Indexed(8, sample), 4, start="spawn")) == expected.tolist()


@pytest.mark.parametrize("options", [{"workers": 0}, {"start": "fork"}, {"start": "spawn"}], ids=str)
@pytest.mark.parametrize(
    "wrap", [lambda source: source, lambda fn: stoker.Callback(fn, length=8)], ids=["source", "fn"]
)
def test_setstate_runs_once(load, journal, options, wrap):
    loader = load(wrap(SetUpWhenUnpickled(8, journal)), 4, **options)
    assert flat(loader) == flat(loader) == [i * i for i in range(8)]
    assert journal.count("set-up") == 1


def test_the_main_script_is_not_run_again(script, journal, start):
    run = script(f"""
        journal.note("main")
        SCALE = 3

        class Tripled:
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return SCALE * index

        print(*np.concatenate(list(stoker.Loader(Tripled(), 2, workers=2, start={start!r}))))
    """)
    assert run.output() == "0 3 6 9"
    assert journal.count("main") == 1


def test_spawn_finds_modules_on_the_trainers_path(load, tmp_path, monkeypatch):
    (tmp_path / "late_addition.py").write_text("def build():\n    return [4, 5, 6]\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert flat(load(stoker.Factory("late_addition:build"), start="spawn")) == [4, 5, 6]


def test_construction_and_a_declared_length_do_not_wait_for_set_up(load, journal, start):
    def build():
        journal.note("begun")
        journal.wait("released")
        return Indexed(10)

    loader = load(stoker.Factory(build, length=10), 4, start=start)
    journal.wait("begun")
    assert len(loader) == 3
    assert loader.stats()["setup_seconds"] is None
    journal.note("released")
    assert flat(loader) == list(range(10))


def test_the_loader_sees_the_source_as_it_was_until_refresh(load, start):
    source = [1, 2, 3]
    loader = load(source, 2, start=start)
    source[:] = [5, 6, 7, 8, 9]
    assert (len(loader), flat(loader), flat(loader)) == (2, [1, 2, 3], [1, 2, 3])
    loader.refresh()
    source[:] = [0]
    assert (len(loader), flat(loader)) == (3, [5, 6, 7, 8, 9])


def test_refresh_keeps_the_position_and_voids_what_was_prefetched(load):
    source = np.arange(12)
    loader = load(source, 2, prefetch=6)
    loader.block_till_ready_async_prefetch()
    batches = iter(loader)
    assert lists(islice(batches, 2)) == [[0, 1], [2, 3]]
    source += 100
    loader.refresh()
    assert lists(batches) == chunks(range(104, 112), 2)


def test_loaders_with_one_key_share_one_set_up(load, journal, start):
    loaders = [load(Watched(8, journal), size, key="v1", start=start, seed=size) for size in (1, 2, 4)]
    assert len(set.union(*map(templates, loaders))) == 1
    assert journal.count("pickled") == (start == "spawn")


def test_equal_spawned_jobs_share_a_template_without_a_key(load, journal):
    loaders = [load(stoker.Factory(set_up, (journal,)), 4, start="spawn") for _ in range(3)]
    assert set.union(*map(templates, loaders)) == set(journal.values("set-up"))
    assert journal.count("set-up") == 1


def test_unequal_sources_without_a_key_share_nothing(load, start):
    source = [1, 2]
    first = load(source, start=start)
    source[0] = 9
    assert (flat(load(source, start=start)), flat(first)) == ([9, 2], [1, 2])


@pytest.mark.parametrize(
    "difference",
    [
        {"key": "v2"},
        {"env": {"A": "1"}},
        {"worker_init": os.getpid},
        {"collate": lambda rows: np.array(rows).T},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_jobs_that_differ_do_not_share(load, journal, difference):
    first = load(Watched(8, journal), 4, key="v1")
    second = load(Watched(8, journal), 4, **{"key": "v1", **difference})
    assert templates(first).isdisjoint(templates(second))


def test_one_key_does_not_join_collates_that_differ_only_in_what_they_hold(load):
    loaders = [load(Indexed(2), 2, key="v1", collate=lambda _, factor=factor: factor) for factor in (1, 2)]
    assert [list(loader) for loader in loaders] == [[1], [2]]


def test_one_key_does_not_join_sources_of_two_classes(load):
    assert [flat(load(source, key="v1")) for source in ([1, 2], (3, 4))] == [[1, 2], [3, 4]]


def test_a_shared_job_outlives_the_loader_that_made_it(load, start):
    first, second = (load(Indexed(40), 4, key="v1", start=start) for _ in range(2))
    first.close()
    assert flat(second) == list(range(40))


def test_refresh_rebuilds_a_keyed_job_for_its_own_loader(load):
    source = [1, 2]
    first, second = (load(source, key="v1") for _ in range(2))
    source[0] = 9
    second.refresh()
    assert (flat(first), flat(second)) == ([1, 2], [9, 2])


@pytest.mark.own_receiver
def test_loaders_built_from_many_threads_share_one_receiver_and_one_set_up(load, journal, start):
    def build(_):
        journal.meet("building", 6)
        return load(stoker.Factory(set_up, (journal,)), 4, key="v1", start=start)

    with ThreadPoolExecutor(6) as pool:
        loaders = list(pool.map(build, range(6)))
        assert len(set.union(*pool.map(templates, loaders))) == 1
    assert (journal.count("set-up"), len(receivers())) == (1, 1)


@pytest.mark.own_receiver
def test_loaders_can_come_and_go_on_many_threads(load):
    def run(length):
        with load(Indexed(length), 4) as loader:
            return flat(loader)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(20, 36))) == [list(range(length)) for length in range(20, 36)]


def test_worker_init_runs_once_in_each_executor_before_its_samples(load, journal, start):
    def sample(index):
        dying_once(journal, 9)(index)
        return journal.values("init").count(os.getpid())

    loader = load(
        Indexed(24, sample, SLOW), 4, workers=3, start=start, worker_init=lambda: journal.note("init")
    )
    assert flat(loader) + flat(loader) == [1] * 48
    assert os.getpid() not in journal.values("init")


@pytest.mark.parametrize(
    "env", [{}, {"FLAVOUR": "mint", "CUDA_VISIBLE_DEVICES": "3"}], ids=["default", "given"]
)
@pytest.mark.own_receiver
def test_env_is_set_before_set_up_and_hides_gpus_by_default(load, monkeypatch, start, env):
    def build():
        return [(os.environ["FLAVOUR"], os.environ["CUDA_VISIBLE_DEVICES"])]

    load(Indexed(1)).block_till_ready_async_prefetch()  # the receiver starts before the variables change
    monkeypatch.setenv("FLAVOUR", "plain")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    seen = list(load(stoker.Factory(build), None, env=env, start=start))
    assert seen == [("mint", "3") if env else ("plain", "")]
    assert build() == [("plain", "0")]
