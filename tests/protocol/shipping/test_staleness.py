"""The less obvious ways in which a job could be stale, or differ between workers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from coordination import Journal, wait_until
from oracle import flat
from processes import write_files
from sources import Indexed

import stoker

SHOW = "\nwith stoker.Loader({source}, 9, {options}) as loader: print(*next(iter(loader)))"
CLASS = """
import argparse, functools, pathlib
class Reads:
    def __len__(self): return 1
    def __getitem__(self, index): return self.cached(index) + self.once
    @functools.lru_cache
    def cached(self, index): return {expression}
    @functools.cached_property
    def once(self): return 0
"""
CHANGES = {
    "a seed that a factory draws from": (
        "generator = np.random.default_rng({value})\ndef make(): return [int(generator.integers(10**9))]",
        "stoker.Factory(make)",
        "",
    ),
    "a keyed factory's argument": ("", "stoker.Factory(range, ({value}, 3))", "key='k'"),
    "a global array under a key": (
        CLASS.format(expression="MEAN[0]") + "MEAN = np.array([{value}])",
        "Reads()",
        "key='k'",
    ),
    "parsed arguments under a key": (
        CLASS.format(expression="int(args.root.name)")
        + "args = argparse.Namespace(root=pathlib.Path('{value}'))",
        "Reads()",
        "key='k'",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.long_after_first
def test_a_changed_setting_makes_a_new_job_and_an_unchanged_one_does_not(pod, script, change):
    code, source, options = CHANGES[change]
    program, before = code + SHOW.format(source=source, options=options), len(pod.events("job_started"))
    first, again, changed = (
        script(program.replace("{value}", value), STOKER_ADDRESS=pod.address).output() for value in "112"
    )
    assert first == again != changed
    assert len(pod.events("job_started")) - before == 2


def test_a_module_variable_that_was_set_at_run_time_is_named(pod, script, tmp_path):
    write_files(tmp_path, {"scaling.py": "SCALE, SAME = 1, 1\ndef scaled(index): return SCALE * SAME"})
    source = "stoker.Map([0], scaling.scaled)"
    run = script(
        "import scaling\nscaling.SCALE = 7" + SHOW.format(source=source, options=""),
        STOKER_ADDRESS=pod.address,
    )
    run.output()
    assert "scaling.SCALE differs" in run.stderr and "SAME" not in run.stderr


@pytest.mark.long
def test_workers_order_a_set_of_strings_alike(serve, load):
    def names():
        return list({f"class {number}" for number in range(50)})

    workers = [serve(env={"PYTHONHASHSEED": seed}) for seed in "12"]
    first, second = (list(load(stoker.Factory(names), 50, cluster=worker.address)) for worker in workers)
    assert first == second


def test_an_edit_to_a_module_that_only_the_worker_has_makes_a_new_job(serve, load):
    worker = serve(files={"theirs.py": "def make(): return [1]"})
    assert flat(load(stoker.Factory("theirs:make"), cluster=worker.address)) == [1]
    write_files(worker.folder, {"theirs.py": "def make(): return [22]"})
    assert flat(load(stoker.Factory("theirs:make"), cluster=worker.address)) == [22]


def reader_of(path):
    def read():
        journal, text = Journal(path.parent), path.read_text()
        journal.note("read")
        journal.wait("go on")
        return [int(text)]

    return stoker.Factory(read)


def test_refresh_during_a_set_up_starts_it_again(pod, load, journal, tmp_path):
    (tmp_path / "data").write_text("1")
    loader = load(reader_of(tmp_path / "data"), cluster=pod.address)
    journal.wait("read")
    (tmp_path / "data").write_text("2")
    loader.refresh()
    journal.wait("read", 2)
    journal.note("go on")
    assert flat(loader) == [2]


def test_warm_starts_over_when_its_worker_restarts(serve, connect, journal, tmp_path):
    (tmp_path / "data").write_text("1")
    worker = serve()
    cluster = connect(worker)
    with ThreadPoolExecutor(1) as thread:
        warming = thread.submit(cluster.warm, reader_of(tmp_path / "data"))
        journal.wait("read")
        worker.kill()
        journal.note("go on")
        serve(listen=worker.address)
        warming.result()
    assert [job.ready for job in cluster.workers()[0].jobs] == [True]


def test_a_source_larger_than_the_worker_s_memory_says_so(serve, load):
    worker = serve("--memory", 60 << 20)
    with pytest.raises(stoker.SourceError, match="--memory is 60 MiB"):
        next(iter(load(np.zeros(70 << 20, np.uint8), cluster=worker.address)))


@pytest.mark.long
def test_a_pause_of_the_one_good_worker_is_an_outage_and_not_the_other_s_error(serve, connect, load, caplog):
    def only_where_there_is_data():
        os.stat("data")
        return Indexed(10**6)

    good, bad = serve(files={"data": ""}), serve()
    loader = load(stoker.Factory(only_where_there_is_data), cluster=connect(good, bad), prefetch=1)
    batches = iter(loader)
    wait_until(lambda: next(batches) is not None and "goes without" in caplog.text, "the warning")
    os.kill(good.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        taking = thread.submit(lambda: [next(batches) for _ in range(5)])
        try:
            wait_until(lambda: "waits for up to" in caplog.text or taking.done(), "the outage")
        finally:
            os.kill(good.pid, signal.SIGCONT)
        assert len(taking.result()) == 5
