"""The objects of `multiprocessing` work in executors as they do in its own processes.

Each runs in a script, since its helper processes last as long as their interpreter.
"""

import pytest
from processes import write_files
from workers import TOKEN

PROGRAM = """
    import multiprocessing

    class Shared:
        def __init__(self, context, manager):
            self.rows, self.seen = manager.list(range(300)), manager.dict()
            self.queue, self.count = context.Queue(), context.Value("i", 0)
            self.raw, self.lock = context.RawArray("i", 300), context.Lock()
            self.reader, self.writer = context.Pipe()

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            self.queue.put(index)
            self.seen[index] = multiprocessing.parent_process() is not None
            with self.count.get_lock(), self.lock:
                self.count.value += 1
                self.raw[index] = index
                if index == 7:
                    self.writer.send("seven")
            return self.rows[index]

    def check(source, **options):
        everything = list(range(300))
        source.queue.put("first"), source.queue.get(), source[0], source.queue.get()
        with stoker.Loader(source, 10, workers=2, **options) as loader:
            assert np.concatenate(list(loader)).tolist() == everything
            start = loader.stats()["start"]
        assert sorted(source.queue.get(timeout=5) for _ in everything) == everything and source.queue.empty()
        assert dict(source.seen) == dict.fromkeys(everything, True)
        assert (source.count.value, list(source.raw), source.reader.recv()) == (301, everything, "seven")
        print(start)

    manager = multiprocessing.get_context("fork").Manager()
"""


def test_under_fork_and_spawn_and_the_global_start_method(script):
    run = script(
        PROGRAM
        + """
    check(Shared(multiprocessing.get_context("fork"), manager))
    check(Shared(multiprocessing.get_context("spawn"), manager), start="spawn")
    multiprocessing.set_start_method("spawn")
    check(Shared(multiprocessing, manager))
    check(Shared(multiprocessing, manager), start="fork")
    """
    )
    assert run.output().split() == ["fork", "spawn", "spawn", "fork"]
    assert not run.stderr


def test_a_source_that_cannot_be_spawned_as_the_global_method_asks_is_forked_with_a_warning(script):
    run = script("""
        import multiprocessing, threading
        multiprocessing.set_start_method("spawn")
        source = sources.Indexed(4)
        source.lock = threading.Lock()
        with stoker.Loader(source, 4, workers=1) as loader:
            print(*next(iter(loader)), loader.stats()["start"])
    """)
    assert run.output() == "0 1 2 3 fork"
    assert "start method is spawn. But it forks" in run.stderr and "source.lock" in run.stderr


def test_a_spawn_that_nobody_asked_stoker_for_names_the_variables_that_it_lacks(script):
    run = script("""
        import multiprocessing
        multiprocessing.set_start_method("spawn")
        sources.SLOW = 5.0
        list(stoker.Loader(sources.Indexed(1), workers=1))
    """)
    run.output()
    assert "sources.SLOW differs" in run.stderr


def test_and_has_those_that_the_job_reads_or_else_forks(script, tmp_path):
    project = """
        import numpy as np
        MEAN, NAMES, MISSING = np.zeros(1), {}, object()
        class Rows:
            scale = 1
            def __len__(self): return 1
            def __getitem__(self, index, default=MISSING):
                return f"{MEAN[0]},{NAMES.get(index)},{self.scale},{default is MISSING}"
    """
    write_files(tmp_path, {"project.py": project, "elsewhere/plugin.py": project})
    run = script("""
        import importlib.util, multiprocessing, project
        multiprocessing.set_start_method("spawn")
        spec = importlib.util.spec_from_file_location("plugin", "elsewhere/plugin.py")
        plugin = sys.modules["plugin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)
        for module in project, plugin:
            module.MEAN, module.NAMES[0], module.Rows.scale = np.ones(1), "zero", 3
            with stoker.Loader(module.Rows(), None, workers=1) as loader:
                print(*loader, loader.stats()["start"])
    """)
    assert run.output().split() == ["1.0,zero,3,True", "spawn", "1.0,zero,3,True", "fork"]
    assert "needs the module plugin" in run.stderr


def test_the_trainers_own_children_outlive_a_loader(script):
    run = script("""
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=coordination.hang, daemon=True)
        child.start()
        with stoker.Loader(range(4), workers=2) as loader:
            list(loader)
        child.join(0.1)
        print(child.is_alive())
    """)
    assert run.output() == "True"


@pytest.mark.long
def test_on_a_worker(script, shared_address):
    code = """
        import multiprocessing, pytest

        def build():
            rows = multiprocessing.get_context("fork").Manager().list(range(200))
            journal.note("set-up")
            return sources.Indexed(len(rows), rows.__getitem__)

        rows = multiprocessing.get_context("fork").Manager().list(range(200))
        for source in stoker.Factory(build), sources.Indexed(200, rows.__getitem__):
            assert np.concatenate(list(stoker.Loader(source, 10))).tolist() == list(range(200))
        assert journal.count("set-up") == 1
        source.count = multiprocessing.Value("i")
        with pytest.raises(stoker.SourceError, match="source.count.*only the trainer's own workers"):
            list(stoker.Loader(source))
    """
    script(code, STOKER_ADDRESS=shared_address("ipc"), STOKER_TOKEN=TOKEN).output()
