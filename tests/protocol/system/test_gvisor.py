"""Under gVisor, whose kernel cannot punch holes and has no pidfd, smaps_rollup or POLLRDHUP."""

import sys
import textwrap

import pytest
from places import IMAGES, MAIN_JOB, images_and_workers, program, run

pytestmark = [pytest.mark.long, pytest.mark.timeout(150)]

ON_A_WORKER = """
    import json, os, signal, subprocess, sys
    import numpy as np, stoker

    def sample(index):
        if index == 5 and not os.path.exists("/tmp/crashed"):
            open("/tmp/crashed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.full(1 << 20, index, np.uint8)

    def check(**options):
        for source in stoker.Map(range(8), sample), stoker.Cached(stoker.Map(range(8), sample)):
            with stoker.Loader(source, 2, **options) as loader:
                for _ in range(2):
                    assert np.concatenate(list(loader))[:, -1].tolist() == list(range(8))
        os.remove("/tmp/crashed")

    check(start="fork")
    check(start="spawn")
    assert stoker.profile(range(100), 4, samples=8).samples.count
    os.environ["STOKER_TOKEN"] = os.urandom(16).hex()
    command = [sys.executable, *"-m stoker worker --listen tcp://127.0.0.1:0 --memory 1000000000".split()]
    worker = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    check(cluster=json.loads(worker.stderr.readline())["address"])
    worker.terminate()
    print(*[json.loads(line)["event"] for line in worker.stderr if line.startswith("{")])
"""


def sandboxed(*command):
    return run(program("runsc"), "--rootless", "--network=none", "do", *command)


def test_the_main_job():
    assert images_and_workers(sandboxed(*MAIN_JOB, "--workers", "2").stdout) == [(IMAGES, 2)]


def test_embedded_and_over_tcp_with_crashes_and_one_warning_of_the_bounds():
    result = sandboxed(sys.executable, "-c", textwrap.dedent(ON_A_WORKER))
    assert result.stderr.count("this kernel cannot take back pages") == 1
    events = result.stdout.split()
    assert events.count("unkept_bounds") == 1
    assert events[-1] == "stopped" and "job_failed" not in events
