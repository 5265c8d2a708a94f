"""`stoker connect`, which tells a person what is wrong with the way to the workers."""

import platform
import re
import subprocess

import pytest
from coordination import PATIENCE
from networks import ANOTHER_PYTHON, Names, Proxy, closed_port
from oracle import flat
from sources import Indexed
from workers import STOKER, TOKEN, environment

pytestmark = pytest.mark.of_the_transport


def check(address, *flags, prefix=(), **env):
    run = subprocess.run(
        [*prefix, *STOKER, "connect", address, *flags],
        env=environment({"COLUMNS": "1000", **env}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert "Traceback" not in run.stdout
    assert TOKEN not in run.stdout
    return run.returncode, run.stdout


def complaint(address, **options):
    status, report = check(address, "--timeout", "1.5", **options)
    assert status == 1, report
    return report


@pytest.mark.parametrize("way", ["tcp", pytest.param("encrypted", marks=pytest.mark.not_ucx), "ipc"])
@pytest.mark.long_after_first
def test_a_sound_way_shows_the_worker_its_jobs_and_the_bandwidth(pod, serve, load, way):
    worker = serve(listen="ipc") if way == "ipc" else pod
    assert flat(load(Indexed(2), cluster=worker.address)) == [0, 1]
    status, report = check(worker.address, *["--encrypt"] * (way == "encrypted"))
    assert status == 0, report
    for word in (worker.endpoint, platform.python_version(), "Indexed"):
        assert word in report
    assert re.search(r"\d [MG]i?(B|bit)/s", report)


@pytest.mark.not_ucx
def test_what_is_no_address():
    status, report = check("cpu-1")
    assert status != 0
    assert "tcp://" in report


@pytest.mark.not_ucx
def test_a_name_that_does_not_resolve(tmp_path):
    assert re.search(
        r"nowhere\.test.*resolve", complaint("dns://nowhere.test:7070", prefix=Names(tmp_path).prefix)
    )


def test_one_closed_port_among_sound_workers(pod, closing):
    closed = closing(closed_port())
    report = complaint(f"{pod.address},{closed}")
    assert re.search(rf"(?s){closed}.*(refused|listen)", report)
    assert pod.endpoint in report


@pytest.mark.not_ucx
def test_a_socket_file_that_is_missing(tmp_path):
    assert f"{tmp_path}/nobody" in complaint(f"ipc://{tmp_path}/nobody")


@pytest.mark.not_ucx
def test_a_port_that_belongs_to_something_else(pod):
    report = complaint(f"tcp://127.0.0.1:{pod.listening['metrics_port']}")
    assert re.search("(?i)not a stoker worker", report)


@pytest.mark.parametrize(
    ("token", "advice"),
    [(None, "STOKER_TOKEN"), ("x" * 30, "not accept the token")],
    ids=["missing", "wrong"],
)
@pytest.mark.not_ucx
def test_a_token_that_will_not_do(pod, token, advice):
    assert advice in complaint(pod.address, STOKER_TOKEN=token)


@pytest.mark.not_ucx
def test_a_data_port_behind_a_firewall(pod, closing):
    status, report = check(closing(Proxy(pod, data=False)).address)
    assert status == 0, report
    assert "through the listen port" in report
    assert "data port" in report
    assert "Connection refused" in report
    assert str(pod.listening["data_port"]) in report


@pytest.mark.not_ucx
def test_another_python(serve):
    worker = serve(files=ANOTHER_PYTHON)
    report = complaint(worker.address)
    assert "3.99" in report
    assert worker.endpoint in report
