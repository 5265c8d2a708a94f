"""`stoker profile` on modules in the working directory, here and on a worker."""

import json
import os
import signal
import subprocess
import sys
import time

import processes
import profile_sources as planted
import pytest
from coordination import PATIENCE, wait_until
from networks import Proxy
from workers import TOKEN, environment, long_lived

import stoker
from stoker_protocol.system import machine

pytestmark = pytest.mark.long

SOURCE = """
class Data:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index
"""
SLOW_IMPORT = {
    "data.py": f"import helpers\n{SOURCE}",
    "helpers.py": "import heavy",
    "heavy.py": "import time\ntime.sleep(0.8)",
}


@pytest.fixture
def command(tmp_path, closing):
    def start(files, *arguments):
        processes.write_files(tmp_path, files)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stoker", "profile", *map(str, arguments)],
            cwd=tmp_path,
            env=environment({"STOKER_TOKEN": TOKEN}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        closing(process)
        return process

    return start


def outcome(process):
    output, errors = process.communicate(timeout=2 * PATIENCE)
    assert output, errors
    return process.returncode, json.loads(output)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with long_lived(tmp_path_factory.mktemp("profiled"), files={"only_there.py": SOURCE}) as started:
        yield started


def test_a_slow_import_and_who_imports_it(command):
    status, report = outcome(command(SLOW_IMPORT, "data:Data", "--json"))
    assert status == 0
    assert [(each["cause"], each["subject"]) for each in report["findings"]] == [("slow_import", "heavy")]
    imports = {each["module"]: each for each in report["startup"]["imports"]}
    assert [imports[name]["imported_by"] for name in ("data", "helpers", "heavy")] == [
        None,
        "data",
        "helpers",
    ]
    assert (
        imports["data"]["seconds"] > imports["heavy"]["self_seconds"] > 0.6 > imports["data"]["self_seconds"]
    )


def test_an_import_that_the_caller_is_through_with_still_counts(tmp_path, monkeypatch):
    slow = f"import os, time\ntime.sleep(0.8 * (os.getpid() != {os.getpid()}))\n"
    processes.write_files(tmp_path, {"imported_early.py": slow + SOURCE})
    monkeypatch.syspath_prepend(tmp_path)
    report = stoker.profile(__import__("imported_early").Data(), workers=1)
    assert [(each.cause, each.subject) for each in report.findings] == [("slow_import", "imported_early")]
    assert json.loads(report.to_json()) == report.to_dict()


def test_building_an_instance_at_import_is_set_up(command):
    code = f"import time\n{SOURCE}\ndef build():\n    time.sleep(0.8)\n    return Data()\ndata = build()"
    process = command({"data.py": code}, "data:data")
    output = process.communicate()[0]
    assert process.returncode == 0
    assert output.split("\n")[2].startswith("Cause: Set-up takes") and "in build (data.py:" in output
    assert "Also:" not in output


def test_json_stays_pure_when_the_source_prints(command):
    code = """
        import collections, ctypes, os
        print("at import")
        Sample = collections.namedtuple("Sample", "index")
        def data():
            for index in range(3):
                ctypes.CDLL(None).puts(b"from C")
                ctypes.CDLL(None).fflush(None)
                os.system("echo from a child")
                yield Sample(index)
    """
    process = command({"data.py": code}, "data:data", "--json")
    output, errors = process.communicate()
    assert json.loads(output)["samples"]["count"] == 3
    assert errors.count("at import") == 1 and "from C" in errors and "from a child" in errors


@pytest.mark.parametrize(
    ("code", "stage", "words"),
    [
        ("import not_installed", "import", "not_installed"),
        ("os.abort()", "import", "SIGABRT"),
        ("time.sleep(1000)", "import", "importing data has not ended"),
        ("def data():\n    raise OSError('no such bucket')", "setup", "no such bucket"),
    ],
)
def test_a_failing_start_leaves_the_report_so_far(command, code, stage, words):
    files = {"data.py": f"import os, time, first\n{code}", "first.py": "import time\ntime.sleep(0.05)"}
    timeout = 1 if "sleep" in code else 60
    status, report = outcome(command(files, "data:data", "--json", "--timeout", timeout))
    assert (status, report["error"]["stage"]) == (1, stage)
    assert words in report["error"]["message"] and "data.py" in report["error"]["traceback"]
    assert "first" in [each["module"] for each in report["startup"]["imports"]]


def test_ctrl_c_leaves_the_report_so_far(command, journal, tmp_path):
    code = """
        import time
        def data():
            yield from range(5)
            open("stuck.events", "a").write("1\\n")
            time.sleep(1000)
    """
    process = command({"data.py": code}, "data:data", "--json", "--trace", "trace.json")
    journal.wait("stuck")
    os.killpg(process.pid, signal.SIGINT)
    status, report = outcome(process)
    assert (status, report["interrupted"], report["samples"]["count"]) == (130, True, 5)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_a_cluster_is_measured_on_its_workers(command, worker, tmp_path):
    slow_there = "import os, time\ntime.sleep(0.8 * ('WORKER_LABEL' in os.environ))"
    flags = ("--json", "--cluster", worker.address, "--trace", "trace.json")
    status, report = outcome(command(SLOW_IMPORT | {"heavy.py": slow_there}, "data:Data", *flags))
    assert (status, report["findings"][0]["subject"], report["samples"]["count"]) == (0, "heavy", 20)
    assert report["run"]["workers"] == [worker.address] and report["run"]["bandwidth"] > 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    machines = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    assert {machines[each["pid"]] for each in events if each.get("cat") == "task"} == {worker.address}


def test_sigterm_leaves_the_report_so_far_and_no_job(command, worker, closing, journal, tmp_path):
    code = f"""
        import os, stoker, time
        def data():
            if "WORKER_LABEL" in os.environ:
                open({str(tmp_path / "stuck.events")!r}, "a").write("1\\n")
            time.sleep(1000)
    """
    cluster = closing(stoker.connect(worker.address, token=TOKEN))
    cores = min(8, machine.usable_cores())
    process = command(
        {"data.py": code}, "data:data", "--json", "--cluster", worker.address, "--workers", cores
    )
    journal.wait("stuck")
    names = {job.name for job in cluster.workers()[0].jobs}
    assert names == {"profile of data:data", "profiler's logbook"}
    os.killpg(process.pid, signal.SIGTERM)
    status, report = outcome(process)
    assert (status, report["interrupted"]) == (-signal.SIGTERM, True)
    wait_until(lambda: not cluster.workers()[0].jobs, "the profile's jobs to go")
    assert not [each for each in report["startup"]["imports"] if each["module"].startswith("stoker")]
    # The worker shares this machine's cores.
    assert (report["run"]["executors"], report["run"]["cores"]) == (
        cores + 2,
        min(cores + 2, machine.usable_cores()),
    )


@pytest.mark.parametrize("cached", [False, True])
def test_a_slow_link_is_measured_and_named_and_no_job_stays(worker, closing, cached):
    def throttled(chunk):
        time.sleep(len(chunk) / 20e6)
        return chunk

    keys = planted.names()
    cluster = closing(stoker.connect(closing(Proxy(worker, throttled)).address, token=TOKEN))
    source = stoker.Cached(stoker.Map(keys, planted.large)) if cached else stoker.Map(keys, planted.large)
    report = stoker.profile(source, 2, samples=4, cluster=cluster, step_time=0.001)
    assert (report.error, report.samples.count, len(list(keys))) == (None, 4, 40), report
    assert (report.findings[0].cause, report.advice.limit) == ("slow_link", "network")
    assert report.run.bandwidth < 40e6 and report.advice.bandwidth_needed == pytest.approx(2e9)
    assert cluster.workers()[0].jobs == []
