"""JAX, always in other processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from coordination import free_port

pytestmark = pytest.mark.long

HERE = Path(__file__).parent


def start(devices, *arguments):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, cwd=HERE, **output)


@pytest.mark.timeout(120)
def test_one_process_with_8_devices():
    with start(8, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-q", "jax_cases.py") as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output


@pytest.mark.timeout(120)
def test_two_processes(closing):
    port = free_port()
    ranks = [closing(start(2, "jax_process.py", port, rank)) for rank in range(2)]
    for process in ranks:
        output = process.communicate()[0]
        assert process.returncode == 0 and "all is well" in output, output


def test_a_forked_callback_keeps_off_the_trainers_accelerator(script):
    code = """
        import jax
        source = sources.Indexed(1, lambda _: jax.numpy.zeros(1).device.platform)
        with stoker.Loader(source, None, workers=1) as loader:
            print(*loader, loader.stats()["start"], jax.config.jax_platforms)
    """
    assert script(code, JAX_PLATFORMS="tpu").output() == "cpu fork tpu"
