"""What reaches a worker that has none of the user's files, and what it says when something is missing."""

import os
import time
import warnings

import numpy as np
import pytest
from coordination import wait_until
from networks import Proxy
from oracle import flat, lists
from processes import write_files
from sources import Indexed, Watched, worker_label

import stoker

PROJECT = {
    "project/__init__.py": "",
    "project/settings.json": "1",
    "project/data.py": """
        import json, pathlib
        import top_level
        from .deep.transforms import RELATIVE

        class Dataset:
            def __len__(self):
                return 1

            def __getitem__(self, index):
                import lazy
                setting = json.loads(pathlib.Path(__file__).with_name("settings.json").read_text())
                return [1, setting, RELATIVE, top_level.VALUE, lazy.VALUE]
    """,
    "project/deep/__init__.py": "",
    "project/deep/transforms.py": "RELATIVE = 1",
    "top_level.py": "VALUE = 1",
    "lazy.py": "VALUE = 1",
}


@pytest.fixture
def train(script, pod):
    """Run a script against the pod, and return what it printed."""
    return lambda code: script(code, STOKER_ADDRESS=pod.address, PYTHONDONTWRITEBYTECODE="1").output()


@pytest.mark.parametrize("source", ["Dataset(), key='v1'", "stoker.Factory('project.data:Dataset')"])
@pytest.mark.long_after_first
def test_modules_and_packages_go_by_content_so_no_edit_is_stale(train, tmp_path, source):
    def edit(name, old, new):
        """Neither the size nor the time of the file gives this edit away."""
        path = tmp_path / name
        before = path.stat()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    write_files(tmp_path, PROJECT)
    imports = "" if "Factory" in source else "from project.data import Dataset; "
    code = f"{imports}print(*next(iter(stoker.Loader({source}, batch_size=None))))"
    assert train(code) == "1 1 1 1 1"
    if "Factory" in source:
        edit("project/data.py", "[1,", "[2,")
        assert train(code) == "2 1 1 1 1"
    else:
        edit("project/settings.json", "1", "2")
        assert train(code) == "1 2 1 1 1"
        edit("lazy.py", "1", "2")
        assert train(code) == "1 2 1 1 2"


def test_a_shipped_module_wins_over_the_workers_own_copy(serve, script, tmp_path):
    module = "def sample(index): return {!r}"
    worker = serve(files={"decoding.py": module.format("image")})
    write_files(tmp_path, {"decoding.py": module.format("edited")})
    code = "import decoding; print(*stoker.Loader(stoker.Map([0], decoding.sample), None))"
    assert script(code, STOKER_ADDRESS=worker.address).output() == "edited"


def test_classes_of_main_go_by_value_and_come_back_as_themselves(train, journal):
    code = """
        import dataclasses, enum, typing
        journal.note("script ran")
        SCALE = 10

        class Split(enum.Enum):
            TRAIN = 1

        class Box(typing.NamedTuple):
            left: int

        @dataclasses.dataclass
        class Sample:
            box: Box
            split: Split

        class CorruptError(Exception):
            pass

        class Dataset(sources.Indexed):
            def __getitem__(self, index):
                if index == 2:
                    raise CorruptError(index)
                return Sample(Box(SCALE * super().__getitem__(index)), Split.TRAIN)

        batches = iter(stoker.Loader(Dataset(4), 2))
        batch = next(batches)
        print(type(batch) is Sample, type(batch.box) is Box, batch.split[0] is Split.TRAIN, batch.box.left)
        try:
            next(batches)
        except stoker.SampleError as error:
            print(type(error.__cause__) is CorruptError, "raise CorruptError" in error.remote_traceback)
    """
    assert train(code).splitlines() == ["True True True [ 0 10]", "True True"]
    assert journal.count("script ran") == 1


def test_a_module_imported_by_a_computed_name_is_missed_by_name_until_ship_names_it(train, pod, tmp_path):
    write_files(tmp_path, {"plugin_a.py": "DATA = [4, 5]"})
    code = """
        import importlib
        source = stoker.Factory(lambda letter: importlib.import_module("plugin_" + letter).DATA, ("a",))
        try:
            list(stoker.Loader(source))
        except stoker.SourceError as error:
            print(error)
        with stoker.connect(ship=["plugin_a"]) as cluster:
            print(*stoker.Loader(source, None, cluster=cluster))
    """
    error, _, values = train(code).rpartition("\n")
    for word in (pod.endpoint, "plugin_a", "ship="):
        assert word in error
    assert values == "4 5"


@pytest.mark.long
def test_a_library_that_is_missing_or_of_another_version_is_named(serve, script, tmp_path):
    lacking = serve(files={"sitecustomize.py": "import sys; sys.modules['tqdm'] = None"})
    older = serve(
        files={
            "tqdm/__init__.py": "__version__ = '0.0.7'",
            "tqdm-0.0.7.dist-info/METADATA": "Metadata-Version: 2.1\nName: tqdm\nVersion: 0.0.7\n",
            "tqdm-0.0.7.dist-info/top_level.txt": "tqdm\n",
        }
    )
    write_files(tmp_path, {"progress.py": "import tqdm\ndef sample(index): return tqdm.__version__"})
    code = """
        import logging, progress
        logging.basicConfig(level=logging.INFO)
        print(*stoker.Loader(stoker.Map([0], progress.sample), None))
    """
    failed, warned = (script(code, STOKER_ADDRESS=worker.address) for worker in (lacking, older))
    assert failed.wait() == 1
    for word in ("SourceError", lacking.endpoint, "tqdm", "install"):
        assert word in failed.stderr.replace("Install", "install")
    assert warned.output() == "0.0.7"
    assert any("tqdm" in line and "0.0.7" in line for line in warned.stderr.splitlines())


@pytest.mark.parametrize("place", ["set-up", "sample"])
def test_a_file_that_only_the_trainer_has_names_the_worker_and_the_fix(
    pod, load, tmp_path, monkeypatch, place
):
    def read(*_):
        with open("labels.csv") as file:
            return file.readlines()

    write_files(tmp_path, {"labels.csv": "cat"})
    monkeypatch.chdir(tmp_path)
    source = stoker.Factory(read) if place == "set-up" else Indexed(1, read)
    with pytest.raises(stoker.SourceError if place == "set-up" else stoker.SampleError) as caught:
        list(load(source, cluster=pod.address))
    assert isinstance(caught.value.__cause__, FileNotFoundError)
    assert pod.endpoint in str(caught.value)
    assert caught.match("labels.csv") and caught.match("(?i)not shipped|mount")


def test_a_source_that_cannot_be_pickled_names_factory(pod, load):
    with pytest.raises(stoker.SourceError, match="Factory"):
        list(load(Indexed(2, (i for i in "ab").send), cluster=pod.address))


def test_a_source_is_pickled_once_and_set_up_once_on_each_worker(serve, connect, load, journal):
    class Counted(Watched):
        def __setstate__(self, state):
            self.__dict__.update(state, fn=worker_label, delay=0.005)
            journal.note("set-up")

    workers = serve(), serve()
    loader = load(Counted(32, journal), 4, cluster=connect(*workers))
    wait_until(lambda: set(flat(loader)) == {worker.label for worker in workers}, "both workers to serve")
    assert (journal.count("pickled"), journal.count("set-up")) == (1, 2)


@pytest.mark.long
def test_a_large_source_crosses_the_network_once_for_all_ranks(pod, script, journal, closing):
    proxy = closing(Proxy(pod))
    code = """
        table = np.random.default_rng(0).integers(256, size=(6, 4 << 20), dtype=np.uint8)
        source = sources.Indexed(6, lambda i: (i, table[i].sum()))
        journal.meet("starting", 3)
        for index, total in stoker.Loader(source, None, shard="auto"):
            assert total == table[index].sum()
            print(index)
    """
    runs = [script(code, RANK=rank, WORLD_SIZE="3", STOKER_ADDRESS=proxy.address) for rank in "012"]
    assert [run.output().split() for run in runs] == [["0", "3"], ["1", "4"], ["2", "5"]]
    assert 24 << 20 < len(proxy.to_worker) < 30 << 20


def test_a_read_only_memmap_goes_by_path(pod, connect, load, closing, tmp_path):
    np.save(tmp_path / "table.npy", np.arange(1 << 20).reshape(4, -1))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    proxy = closing(Proxy(pod))
    assert lists(load(Indexed(4, lambda i: table[i, 1]), 4, cluster=connect(proxy))) == [table[:, 1].tolist()]
    assert len(proxy.to_worker) < 1 << 20


def test_a_job_sees_env_from_its_first_import_and_nothing_else_of_the_trainers(train, tmp_path):
    seen = "[os.environ.get(name) for name in ('SPLIT', 'PRIVATE', 'CUDA_VISIBLE_DEVICES')]"
    write_files(tmp_path, {"early.py": f"import os\nSEEN = {seen}\ndef sample(index): return SEEN"})
    code = """
        os.environ["PRIVATE"] = "the trainer's"
        import early
        print(*stoker.Loader(stoker.Map([0], early.sample), None, env={"SPLIT": "train"}))
    """
    assert train(code) == "['train', None, '']"


@pytest.mark.parametrize("listen", ["tcp", "ipc"])
@pytest.mark.long_after_first
def test_prints_and_warnings_reach_the_trainer_but_a_flood_does_not(serve, load, journal, caplog, listen):
    def sample(index):
        if index == 0:
            print("opening the archive")
            warnings.warn("the palette is odd", stacklevel=1)
        elif journal.count("flood"):
            print("chatter\n" * 1000, end="")
        return index

    def arrived(*words):
        assert flat(loader) == list(range(20))
        return all(word in caplog.text for word in words)

    loader = load(Indexed(20, sample), 4, cluster=serve(listen=listen).address)
    wait_until(lambda: arrived("opening the archive", "the palette is odd"), "the worker's output")
    began = time.monotonic()
    journal.note("flood")
    wait_until(lambda: arrived("chatter"), "a part of the flood")
    assert all(arrived() for _ in range(5))
    assert caplog.text.count("chatter") <= 20 * (time.monotonic() - began + 3)
