"""Promise 5: a job is reused exactly when code and source are the same, until it is evicted or refreshed."""

import re

import numpy as np
import pytest
from coordination import wait_until
from oracle import flat
from processes import wait_for_exit
from sources import Indexed, SetUpWhenUnpickled, Watched, set_up

import stoker

DATASET = """
import dataclasses, enum, random

class Split(enum.Enum):
    TRAIN = 1

@dataclasses.dataclass(frozen=True)
class Label:
    name: str

def scale(value):
    return value * FACTOR if "cat" in {"cat", "dog", "eel"} else 0

class Dataset:
    def __init__(self):
        self.names = {"cat", "dog", "eel", "fox", "gnu"}
        self.labels = {"all": frozenset(map(Label, self.names))}
        self.generators = np.random.default_rng(), np.random.RandomState(), random.Random()
        self.split, self.transform = Split.TRAIN, lambda value: scale(value) + len(self.names)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.transform(index), sum(generator.random() for generator in self.generators)

def run(**options):
    with stoker.Loader(Dataset(), 2, **options) as loader:
        (batch,) = loader
    print(*batch[0], *batch[1], flush=True)
"""


@pytest.fixture
def started(pod):
    """How many jobs the pod has set up during this test."""
    before = len(pod.events("job_started"))
    return lambda: len(pod.events("job_started")) - before


def verdicts(caplog):
    """The lines that say whether a job was warm, and forget them."""
    lines = [text for text in caplog.messages if re.search(r"\b(warm|cold)\b", text)]
    caplog.clear()
    return lines


def test_a_script_run_again_is_warm_whatever_its_hash_seed_and_its_other_lines(pod, script, started):
    def run(code, hash_seed):
        return script(code, STOKER_ADDRESS=pod.address, PYTHONHASHSEED=hash_seed).output()

    first = run(f"FACTOR = 3\n{DATASET}\nrun()", "1")
    assert first.startswith("5 8 ")
    assert run(f"LEARNING_RATE = 0.1\n\nFACTOR = 3\n{DATASET}\nrun(prefetch=3)", "2") == first
    assert started() == 1
    assert run(f"FACTOR = 4\n{DATASET}\nrun()", "1").startswith("5 9 ")


@pytest.mark.long
def test_a_notebook_cell_run_again_is_warm_and_an_edited_one_is_not(pod, script, started):
    code = f"""
        import linecache

        def execute(number, cell):
            name = f"/tmp/ipykernel_{{os.getpid()}}/{{number}}.py"
            linecache.cache[name] = len(cell), None, cell.splitlines(True), name
            exec(compile(cell, name, "exec"), globals())

        del __file__
        cell = "FACTOR = 7\\n" + {DATASET!r}
        execute(1, cell + "run()")
        execute(2, cell + "run()")
        execute(3, cell + "run(key='cats')")
        execute(4, cell.replace("value * FACTOR", "value - FACTOR") + "run(key='cats')")
    """
    first, again, keyed, edited = script(code, STOKER_ADDRESS=pod.address).output().splitlines()
    assert first == again == keyed
    assert (first.split()[:2], edited.split()[:2]) == (["5", "12"], ["-2", "-1"])
    assert started() == 3


def test_batch_size_seed_and_shard_are_no_part_of_a_job(pod, load, journal):
    for options in ({"batch_size": 2}, {"batch_size": 3, "seed": 1, "shuffle": True}, {"shard": (1, 2)}):
        with load(SetUpWhenUnpickled(6, journal), cluster=pod.address, **options) as loader:
            assert set(flat(loader)) <= {0, 1, 4, 9, 16, 25}
    assert journal.count("set-up") == 1


def test_the_log_says_warm_and_how_old_or_cold_and_what_differed(pod, connect, load, caplog, started):
    def line(**job):
        with load(**job, cluster=cluster, name="photos") as loader:
            assert list(loader)
        (text,) = verdicts(caplog)
        assert "photos" in text
        return text

    cluster, job = connect(pod), {"source": Indexed(3)}
    assert "cold" in line(**job)
    assert re.search(r"warm.*\d", line(**job))
    changes = {"source": Indexed(4), "collate": "list", "env": {"SPLIT": "test"}, "worker_init": int}
    for name, value in changes.items():
        job[name] = value
        text = line(**job)
        assert "cold" in text
        assert {part for part in changes if re.search(rf"\b{part}\b", text)} == {name}
    assert started() == 5


def test_a_keyed_source_is_not_pickled_where_its_job_is_warm(pod, script, load, journal):
    code = "print(len(list(stoker.Loader(sources.Watched(5, journal), key=journal.directory))))"
    assert script(code, STOKER_ADDRESS=pod.address).output() == "5"
    assert len(list(load(Watched(5, journal), cluster=pod.address, key=journal.directory))) == 5
    assert journal.count("pickled") == 1
    assert len(list(load(Watched(9, journal), cluster=pod.address, key="another"))) == 9
    assert journal.count("pickled") == 2


def test_a_factory_is_known_by_its_arguments(pod, connect, load, journal):
    cluster = connect(pod)
    for length, set_ups in ((4, 1), (4, 1), (5, 2), (4, 2)):
        with load(stoker.Factory(set_up, (journal, length)), cluster=cluster) as loader:
            assert (len(list(loader)), journal.count("set-up")) == (length, set_ups)


def test_one_changed_element_of_a_large_array_is_another_job(pod, connect, load):
    cluster, table = connect(pod), np.zeros((2, 1 << 20), np.uint8)
    for value in (0, 1):
        table[1, 500_001] = value
        assert flat(load(Indexed(2, lambda i: table[i].sum()), 2, cluster=cluster)) == [0, value]


def test_refresh_rebuilds_the_job_on_every_worker_and_for_later_loaders(serve, connect, load, journal):
    def build():
        journal.note("set-up")
        version = journal.count("edit")
        return Indexed(32, lambda _: version, 0.002)

    cluster, source = connect(serve(), serve()), stoker.Factory(build)
    loader = load(source, 4, cluster=cluster)
    assert flat(loader) == [0] * 32
    wait_until(lambda: sum(job.ready for info in cluster.workers() for job in info.jobs) == 2, "both set-ups")
    journal.note("edit")
    with load(source, 4, cluster=cluster) as unaware:
        assert flat(unaware) == [0] * 32
    loader.refresh()
    assert flat(loader) + flat(loader) == [1] * 64
    journal.wait("set-up", 4)
    loader.close()
    assert flat(load(source, 4, cluster=cluster)) == [1] * 32
    assert journal.count("set-up") == 4


def test_refresh_sends_a_keyed_source_again(pod, load):
    data = [1, 2]
    loader = load(data, 2, cluster=pod.address, key="mutable")
    assert flat(loader) == [1, 2]
    data[0] = 7
    loader.refresh()
    assert flat(loader) == [7, 2]


def test_an_idle_job_goes_by_age_and_one_in_use_stays(serve, connect, load, journal):
    worker = serve("--idle-seconds", 0.3)
    cluster = connect(worker)
    used = load(Indexed(3), cluster=cluster)
    assert flat(used) == [0, 1, 2]
    with load(stoker.Factory(set_up, (journal,)), 4, cluster=cluster) as idle:
        processes = {*flat(pids for batch in idle for pids in batch)}
    wait_for_exit(processes)
    assert [job.name for job in cluster.workers()[0].jobs] == ["Indexed"]
    assert flat(used) == [0, 1, 2]
    assert (len(worker.events("job_started")), len(worker.wait_for("job_evicted"))) == (2, 1)


@pytest.mark.long
def test_beyond_the_memory_the_job_that_was_unused_longest_goes(serve, connect, load):
    def hoard(number):
        return np.full((1, 160 << 20), number, np.uint8)[:, :1]

    worker = serve("--memory", 500 << 20, executors=1)
    cluster = connect(worker)
    for number in (1, 2, 1, 3):
        with load(stoker.Factory(hoard, (number,)), None, cluster=cluster) as loader:
            assert flat(loader) == [number]
    worker.wait_for("job_evicted")
    assert [cluster.evict(stoker.Factory(hoard, (number,))) for number in (1, 2, 3)] == [1, 0, 1]
