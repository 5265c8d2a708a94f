"""Reading cgroup limits, from a made-up file system."""

import os

import pytest

from stoker_protocol.system import machine

V2, V1 = "0::/pod/app\n", "4:memory:/pod\n2:cpu,cpuacct:/pod\n"


def root_with(tmp_path, membership, files):
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"pod/app/cpu.max": "max 100000"}, 64),
        (V2, {"pod/app/cpu.max": "250000 100000"}, 3),
        (V2, {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "400000 100000"}, 4),
        (V2, {"cpu.max": "10000 100000"}, 1),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "600000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 6),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_follow_the_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    assert machine.usable_cores(root_with(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "name"), [(V2, "pod/memory.max"), (V1, "memory/pod/memory.limit_in_bytes")]
)
def test_memory_follows_the_limit(tmp_path, membership, name):
    assert machine.usable_memory(root_with(tmp_path, membership, {name: "123456789\n"})) == 123456789
