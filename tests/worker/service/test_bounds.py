"""Promise 6 on a worker: its memory, its disk, and which jobs make way."""

import contextlib
import errno
import hashlib
import os
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from coordination import hang, wait_until
from environments import disk_used
from oracle import flat
from processes import write_files
from sources import Indexed

import stoker
from stoker_protocol.messages import wire
from stoker_protocol.messages.tasks import Manifest
from stoker_protocol.shipping import parcels
from stoker_worker.service import eviction
from stoker_worker.service.container_memory import ContainerMemory
from stoker_worker.service.file_store import FileStore, Folder, NoRoom
from stoker_worker.service.package_store import PackageStore

long = pytest.mark.long
MIB = 1 << 20


@pytest.fixture
def idle():
    """The folders that the store may evict."""
    return []


@pytest.fixture
def store(tmp_path, monkeypatch, idle):
    def evict():
        return bool(idle) and not idle.pop(0).close()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    files = FileStore(3 * MIB, evict)
    with contextlib.closing(files.folders):
        yield files


def filled(store, name, files):
    folder = Folder(store, name)
    list(folder.add_code(files))
    return folder


def test_equal_files_are_stored_once_and_go_with_their_last_job(store, tmp_path):
    common = {"a/big.py": b"#" * MIB, "a/settings.json": b"{}"}
    folders = [filled(store, str(edit), common | {"a/edited.py": b"%d" % edit}) for edit in range(30)]
    assert MIB < disk_used(tmp_path) < 1.6 * MIB and MIB < store.used < 1.6 * MIB
    (folders[0].path / "a/settings.json").write_text("changed")
    assert (folders[1].path / "a/settings.json").read_text() == "{}"
    assert not (folders[1].path / "a/big.py").stat().st_mode & 0o222
    for folder in folders:
        assert folder.is_intact()
        folder.close()
    assert (store.used, os.listdir(store.folders.root())) == (0, [])


def test_the_limit_evicts_and_then_refuses_but_evicts_nothing_for_what_cannot_fit(store, idle):
    idle += [filled(store, name, {"a.py": name.encode() * MIB}) for name in "ab"]
    with pytest.raises(NoRoom, match=r"takes 4\.0 MiB.*--disk is 3\.0 MiB"):
        filled(store, "huge", {"a.py": bytes(4 * MIB)})
    assert len(idle) == 2
    filled(store, "c", {"a.py": b"c" * 2 * MIB})
    assert len(idle) == 1
    with pytest.raises(NoRoom, match="jobs in use need more"):
        filled(store, "d", {"a.py": b"d" * 2 * MIB})
    assert store.used == 2 * MIB


def test_a_full_disk_evicts(store, idle, tmp_path, monkeypatch):
    def pwrite(fd, data, offset, real=os.pwrite):
        if disk_used(tmp_path) + len(data) > 1.5 * MIB:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", pwrite)
    idle.append(filled(store, "a", {"a.py": b"a" * MIB}))
    assert filled(store, "b", {"a.py": b"b" * MIB}).is_intact() and not idle
    with pytest.raises(NoRoom, match="disk is full"):
        filled(store, "c", {"a.py": b"c" * MIB})
    assert store.used == MIB


def test_without_hard_links_files_are_copied(store, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    assert (filled(store, "a", {"a.py": b"code"}).path / "a.py").read_bytes() == b"code"


@pytest.mark.parametrize(
    ("name", "size", "content", "words"),
    [
        ("../out.py", 4, b"code", "would leave"),
        ("/out.py", 4, b"code", "would leave"),
        ("a.py", 4, b"evil", "do not match"),
        ("a.py", 9, b"code", "shorter"),
    ],
)
def test_a_package_that_is_not_what_it_says_is_not_kept(store, tmp_path, name, size, content, words):
    packages = PackageStore(store, 1 << 30, enabled=True)
    digest = parcels.digest_of([(name, hashlib.sha256(b"code").hexdigest(), False)])
    (tmp_path / "upload").write_bytes(content)
    with open(tmp_path / "upload") as file, pytest.raises(ValueError, match=words):
        list(packages.add(wire.Package("a", "1", digest, "", [(name, size, False)]), file.fileno(), 0))
    assert (packages.take(digest), store.used, os.listdir(store.folders.root())) == (None, 0, [])


def job(name, size=100, priority=1.0, growth=0, used=0.0, replaced_by=None):
    return SimpleNamespace(**locals())


def test_idle_jobs_go_by_edits_then_by_priority_then_by_age():
    jobs = [
        job("new", used=2),
        job("old", used=1),
        job("low", priority=0.5, used=3),
        job("edited", priority=4, used=4, replaced_by="a"),
    ]
    assert [each.name for each in eviction.idle_in_order(jobs)] == ["edited", "low", "old", "new"]


def test_low_priorities_are_ended_first_but_not_in_vain():
    def ended(shortfall, growth):
        return [
            each.name
            for each in eviction.near_the_limit([*jobs, job("growing", priority=2, growth=growth)], shortfall)
        ]

    jobs = [job("high", 900, 4), job("small", 10), job("large", 50)]
    assert [eviction.over_the_bound(jobs, memory).name for memory in (950, 899)] == ["large", "high"]
    assert [ended(each, 50 * MIB) for each in (40, 55, 70)] == [["large"], ["large", "small"], ["growing"]]
    assert ended(40, 0) == []


def test_other_data_is_no_edit_and_other_code_is():
    def manifest(source="1", module="1", script="1", name="Photos"):
        return Manifest(name, {"source": source}, {"a.py": module}, {}, {}, script={"train.py": script})

    others = (
        manifest("2"),
        manifest(module="2"),
        manifest("2", script="2"),
        manifest(module="2", name="Texts"),
    )
    assert [eviction.is_edit(manifest(), other) for other in others] == [False, True, True, False]


def cgroup(root, current, cache=0):
    files = {"memory.max": "1048576000\n", "memory.current": f"{current}\n"}
    files["memory.stat"] = f"anon 1\nshmem 5\nactive_file {cache // 2}\ninactive_file {cache // 2}\n"
    write_files(root / "sys/fs/cgroup/pod", files | {"worker/memory.max": "max\n"})
    write_files(root, {"proc/self/cgroup": "0::/pod/worker\n"})


def test_the_containers_margin_leaves_out_the_page_cache_and_widens_with_growth(tmp_path):
    def shortfall(current, cache=0):
        cgroup(tmp_path, current * MIB, cache * MIB)
        return container.shortfall() // MIB

    assert not ContainerMemory(tmp_path)
    cgroup(tmp_path, 0)
    container = ContainerMemory(tmp_path)
    assert [shortfall(1000, 60), shortfall(960), shortfall(800), shortfall(920), shortfall(920)] == [
        0,
        10,
        0,
        20,
        0,
    ]


@long
def test_the_growing_job_is_ended_before_the_container_is_full(
    serve, connect, load, audit, journal, tmp_path
):
    def grow():
        hoard = np.ones(64 * MIB, np.uint8)
        journal.note("grown")
        hang()
        return hoard

    cgroup(tmp_path, 100 * MIB)
    code = f"""
        import pathlib, stoker_worker.service.container_memory as module
        module.ROOT = pathlib.Path({str(tmp_path)!r})
    """
    cluster = connect(serve(files={"sitecustomize.py": code}))
    run = audit(cluster)
    run.take()
    loader = load(stoker.Factory(grow), cluster=cluster)
    (pid,) = journal.wait("grown")
    cgroup(tmp_path, 960 * MIB)
    with pytest.raises(stoker.SourceError, match="container is about to reach its limit of 1,000 MiB"):
        loader.block_till_ready_async_prefetch(timeout=20)
    cgroup(tmp_path, 100 * MIB)
    run.take(20)
    assert pid not in {
        each.pid for each in psutil.Process().children(recursive=True) if each.status() != "zombie"
    }


@long
def test_memory_pressure_ends_the_low_priority_though_it_is_smaller(serve, connect, load):
    def hoard(size):
        return np.ones((1, size * MIB), np.uint8)[:, :1]

    worker = serve("--memory", 300 * MIB, executors=1)
    cluster = connect(worker)
    load(stoker.Factory(hoard, (100,)), None, cluster=cluster, priority=0.5).block_till_ready_async_prefetch()
    high = load(stoker.Factory(hoard, (200,)), None, cluster=cluster, priority=4)
    assert "priority of 0.5 is below" in worker.wait_for("job_failed")[0]["reason"]
    assert flat(high) == [1]


@long
@pytest.mark.parametrize("mapped", [0, 128], ids=["small jobs", "mapped data"])
def test_memory_is_counted_within_15_percent_of_pss(serve, connect, tmp_path, mapped):
    def build(number):
        return [np.sum(data := np.memmap(tmp_path / "data", mode="r")), data[:1]] if mapped else [number]

    def ratio():
        stands_by = min(server.children(), key=lambda each: len(each.children()))
        jobs = [each for each in server.children(recursive=True) if each != stands_by or each.children()]
        pss = sum(each.memory_full_info().pss for each in jobs) - mapped * MIB
        return sum(each.memory for each in cluster.workers()[0].jobs) / pss

    (tmp_path / "data").write_bytes(bytes(mapped * MIB))
    worker = serve()
    cluster, server = connect(worker), psutil.Process(worker.pid)
    for number in range(1 if mapped else 3):
        cluster.warm(stoker.Factory(build, (number,)))
    wait_until(lambda: 0.85 < ratio() < 1.15, "the jobs to be weighed")


@long
def test_edits_keep_few_jobs_and_one_copy_of_the_code_and_spare_other_jobs(
    serve, connect, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    worker = serve(executors=1)
    cluster = connect(worker)
    cluster.warm(Indexed(3))
    write_files(tmp_path, {"edited/ballast.py": "#" * 4 * MIB})
    for edit in range(5):
        write_files(tmp_path, {"edited/__init__.py": f"def build(): return [{edit}]"})
        with stoker.Loader(stoker.Factory("edited:build"), cluster=cluster) as loader:
            assert flat(loader) == [edit]
    assert [event["reason"] for event in worker.wait_for("job_evicted", 2)] == ["replaced"] * 2
    assert [each.name for each in cluster.workers()[0].jobs].count("Indexed") == 1
    assert len(cluster.workers()[0].jobs) == 4
    assert disk_used(worker.temporary) < 5 * MIB


@long
def test_disk_evicts_idle_jobs_and_names_itself_when_that_is_not_enough(
    serve, connect, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    worker = serve("--disk", 3 * MIB, executors=1)
    cluster = connect(worker)
    for name, size in {"first": 2, "second": 2, "third": 4}.items():
        write_files(tmp_path, {f"{name}.py": f"def {name}(): return [1]\n{'#' * size * MIB}"})
    for name in ("first", "second"):
        cluster.warm(stoker.Factory(f"{name}:{name}"))
    with pytest.raises(stoker.SourceError, match=r"--disk is 3\.0 MiB"):
        cluster.warm(stoker.Factory("third:third"))
    assert [event["reason"] for event in worker.events("job_evicted")] == ["disk"]
    assert disk_used(worker.temporary) < 3 * MIB
