"""Real workers get the packages that they lack from the trainer."""

import importlib
import io
import os
import sys

import numpy as np
import pytest
from environments import install, python_without
from networks import Proxy
from oracle import flat
from processes import write_files
from sources import Indexed

import stoker
from stoker.extension import LoaderControl

long = pytest.mark.long


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of packages that only the trainer has."""
    folder = tmp_path / "trainer/site-packages"
    folder.mkdir(parents=True)
    monkeypatch.syspath_prepend(folder)
    return folder


def reading(module, tag=None):
    """A source whose sample imports the module. `tag` makes it another job."""
    return Indexed(2, lambda _: (importlib.import_module(module).VALUE, tag)[0])


def values(source, cluster, **options):
    with stoker.Loader(source, 2, cluster=cluster, **options) as loader:
        return flat(loader)


def stored(worker):
    return [event["package"] for event in worker.events("package_stored")]


@pytest.mark.parametrize("listen", ["tcp", "ipc"])
@pytest.mark.long_after_first
def test_a_package_goes_once_with_its_requirements_stays_warm_and_is_never_stale(
    serve, connect, site, listen
):
    install(site, "outer", {"outer/__init__.py": "from inner import VALUE"}, requires=["inner", "numpy"])
    install(site, "inner", {"inner.py": "VALUE = 1"})
    worker = serve(listen=listen)
    cluster = connect(worker)
    assert values(reading("outer"), cluster) == values(reading("outer"), cluster) == [1, 1]
    assert (stored(worker), len(worker.events("job_started"))) == (["outer", "inner"], 1)
    install(site, "inner", {"inner.py": "VALUE = 2"})
    assert values(reading("outer"), cluster) == [2, 2]
    assert (stored(worker), len(worker.events("job_started"))) == (["outer", "inner", "inner"], 2)


@long
def test_pillow_reaches_a_python_that_lacks_it_at_unpickling_in_set_up_and_in_a_sample(
    serve, connect, closing, tmp_path
):
    from PIL import Image

    def decode(_):
        from PIL import Image

        return np.asarray(Image.open(io.BytesIO(jpeg)))

    def set_up():
        return [decode(0), decode(1)]

    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))
    picture.save(file := io.BytesIO(), "JPEG")
    jpeg, opened = file.getvalue(), Image.open(file)
    worker = serve(prefix=python_without(tmp_path / "bare", "PIL", "pillow")[0])
    proxy = closing(Proxy(worker))
    cluster = connect(proxy)
    for source in Indexed(2, lambda _: np.asarray(opened)), stoker.Factory(set_up), Indexed(2, decode):
        with stoker.Loader(source, 2, cluster=cluster) as loader:
            assert np.array_equal(next(iter(loader)), set_up())
    (event,) = worker.events("package_stored")
    assert event["package"] == "pillow"
    assert event["bytes"] < len(proxy.to_worker) < 1.2 * event["bytes"]


@long
def test_ship_replaces_the_workers_version_for_that_job_alone(serve, connect, site, tmp_path):
    prefix, theirs = python_without(tmp_path / "bare", "threadpoolctl")
    # The interpreter that stands by has imported this one, which Stoker itself needs.
    real = importlib.import_module("threadpoolctl").__file__
    with open(real) as file:
        code = file.read()
    for folder, value in (theirs, 1), (site, 2):
        install(
            folder,
            "threadpoolctl",
            {"threadpoolctl.py": f"{code}\nVALUE = {value}".encode()},
            version=str(value),
        )
        install(folder, "same", {"same.py": "VALUE = 3"})
    worker = serve(prefix=prefix)
    source = reading("threadpoolctl")
    assert values(source, connect(worker, ship=["threadpoolctl", "same"])) == [2, 2]
    assert values(source, connect(worker)) == [1, 1]
    assert values(source, connect(worker, ship=["threadpoolctl", "same"])) == [2, 2]
    assert (stored(worker), len(worker.events("job_started"))) == (["threadpoolctl"], 2)


@long
@pytest.mark.parametrize(
    ("flags", "customised", "words"),
    [
        (["--no-shipped-packages"], "", "the worker runs with --no-shipped-packages"),
        (["--disk", 1 << 20], "", r"takes 2\.0 MiB.*the worker's --disk is 1\.0 MiB"),
        ([], "import platform; platform.machine = lambda: 'riscv64'", "the worker has riscv64"),
    ],
)
def test_a_refusal_is_an_error_for_an_import_and_a_warning_for_ship(
    serve, connect, site, caplog, flags, customised, words
):
    files = {"fast/__init__.py": "VALUE = 1", "fast/core.so": b"\x7fELF" + bytes(2 << 20)}
    install(site, "fast", files, tag="cp311-cp311-linux_x86_64")
    worker = serve(*flags, files={"sitecustomize.py": customised}, executors=1)
    with pytest.raises(
        stoker.SampleError, match=f"No module named 'fast'.*{words}.*Install it on the worker"
    ):
        values(reading("fast"), connect(worker))
    caplog.clear()
    assert values(Indexed(2), connect(worker, ship=["fast"])) == [0, 1]
    assert "goes without the trainer's fast" in caplog.text
    assert not stored(worker)


@long
def test_what_a_workers_library_only_tries_is_not_sent_but_what_it_needs_is(serve, connect, site, tmp_path):
    prefix, theirs = python_without(tmp_path / "bare")
    library = """
        import importlib.util
        try:
            import tried
        except ImportError:
            tried = None
        import needed
        VALUE = [tried, importlib.util.find_spec("sought")].count(None) + needed.VALUE
    """
    install(theirs, "library", {"library.py": library})
    install(theirs, "cloud_a", {"cloud/a.py": ""})
    install(site, "cloud_b", {"cloud/b.py": "VALUE = 5"})
    for name in ("tried", "sought", "needed"):
        install(site, name, {f"{name}.py": "VALUE = 10"})
    worker = serve(prefix=prefix)
    assert values(reading("library"), connect(worker)) == [12, 12]
    assert values(reading("cloud.b"), connect(worker)) == [5, 5]
    assert stored(worker) == ["needed", "cloud-b"]


@long
def test_ship_sends_what_a_folder_hides_and_what_is_only_looked_up(serve, connect, site):
    install(site, "hidden", {"hidden/__init__.py": "VALUE = 1"})
    install(site, "described", {"described.py": ""}, version="7")
    worker = serve()
    (worker.folder / "hidden").mkdir()
    cluster = connect(worker, ship=["hidden", "described"])
    assert values(reading("hidden"), cluster) == [1, 1]
    version = Indexed(2, lambda _: int(importlib.import_module("importlib.metadata").version("described")))
    assert values(version, cluster) == [7, 7]


@long
def test_a_package_that_is_installed_after_a_failure_reaches_the_warm_job(pod, connect, site):
    cluster = connect(pod)
    with pytest.raises(stoker.SampleError, match="No module named 'late'"):
        values(reading("late"), cluster)
    install(site, "late", {"late.py": "VALUE = 4"})
    assert values(reading("late"), cluster) == [4, 4]


@long
def test_an_editable_install_goes_as_the_users_code_and_its_requirements_as_packages(
    pod, connect, site, tmp_path, monkeypatch
):
    write_files(tmp_path / "src", {"edited/__init__.py": "from helper import VALUE"})
    install(site, "edited", {"edited.pth": str(tmp_path / "src")}, requires=["helper"])
    install(site, "helper", {"helper.py": "VALUE = 6"})
    monkeypatch.syspath_prepend(tmp_path / "src")
    assert values(reading("edited"), connect(pod, ship=["edited"])) == [6, 6]
    assert "edited" not in stored(pod) and "helper" in stored(pod)


@long
def test_a_job_that_changes_a_shipped_file_does_not_pass_that_on(pod, connect, site):
    def spoil(_):
        import spoilt

        path = importlib.import_module("pathlib").Path(spoilt.__file__)
        path.chmod(0o644)
        path.write_text("VALUE = 8")
        return spoilt.VALUE

    install(site, "spoilt", {"spoilt.py": "VALUE = 7"})
    cluster = connect(pod)
    assert values(reading("spoilt"), cluster) == [7, 7]
    values(Indexed(1, spoil), cluster)
    assert values(reading("spoilt"), cluster) == values(reading("spoilt", "another"), cluster) == [7, 7]


@long
@pytest.mark.parametrize("place", ["fork", "spawn", "cluster"])
def test_pythonpath_in_env_is_honoured(pod, tmp_path, place):
    write_files(tmp_path, {"mounted/only_there.py": "VALUE = 9"})
    where = {"cluster": pod.address} if place == "cluster" else {"workers": 1, "start": place}
    with stoker.Loader(
        reading("only_there"), 2, env={"PYTHONPATH": str(tmp_path / "mounted")}, **where
    ) as loader:
        assert flat(loader) == [9, 9]
    assert str(tmp_path / "mounted") not in sys.path


@long
def test_a_package_that_is_installed_or_edited_later_is_never_stale(serve, connect, site):
    def optional(_):
        try:
            return importlib.import_module("later").VALUE
        except ImportError:
            return 0

    cluster, source = connect(serve()), Indexed(2, optional)
    assert values(source, cluster) == [0, 0]
    install(site, "later", {"later.py": "VALUE = 1"})
    os.utime(site / "later-1.0.dist-info/RECORD", (1, 1))
    assert values(source, cluster) == [1, 1]
    (site / "later.py").write_text("VALUE = 2")
    assert values(source, cluster) == [2, 2]


@long
def test_jobs_that_ask_together_get_one_copy_and_hear_of_a_differing_requirement(
    serve, connect, load, site, caplog
):
    install(site, "shared", {"shared.py": "VALUE = 1" + " " * (4 << 20)}, requires=["xxhash"])
    install(site, "xxhash", {}, version="99")
    worker = serve()
    cluster = connect(worker)
    loaders = [load(reading("shared", tag), 2, cluster=cluster) for tag in range(3)]
    for loader in loaders:
        loader.start_async_prefetch()
    assert [flat(loader) for loader in loaders] == [[1, 1]] * 3
    assert stored(worker) == ["shared"]
    assert ", not 99" in caplog.text


@long
def test_a_trainer_hears_that_its_job_has_got_another_trainers_copy(
    serve, connect, load, tmp_path, monkeypatch, caplog
):
    cluster, loaders = connect(serve()), []
    for value in 1, 2:
        install(site := tmp_path / f"{value}/site-packages", "both", {"both.py": f"VALUE = {value}"})
        with monkeypatch.context() as patch:
            patch.syspath_prepend(site)
            loaders.append(load(reading("both"), 2, cluster=cluster))
            LoaderControl(loaders[-1]).source_info()
    assert flat(loaders[1]) == [1, 1]
    assert "another trainer's copy of both" in caplog.text
