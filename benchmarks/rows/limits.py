"""A 64 MB /dev/shm and `ulimit -n 256`, as in a container: do the right batches still arrive?

The trial runs in a private mount namespace. It keeps large batches that together outgrow /dev/shm, and more
small batches than it may have descriptors, and then checks every byte.
"""

import itertools
import resource
import shutil
import subprocess

from benchmarks import sources
from benchmarks.contestants import STOKER, prepare
from benchmarks.report import Figure, Target
from benchmarks.runner import Runner, UnavailableError, Values
from benchmarks.trainer import verify

SHM_BYTES, DESCRIPTORS = 64 * 2**20, 256
CONFINE = f'mount -t tmpfs -o size={SHM_BYTES} tmpfs /dev/shm && ulimit -n {DESCRIPTORS} && exec "$@"'
SMALL_BATCHES = 300
INTACT = "batches intact"


def measure(runner: Runner) -> list[Figure]:
    large = 3 if runner.quick else 16
    intact = runner.run(trial, STOKER, wrapper=confinement(), large_batches=large)[INTACT]
    return [Figure(INTACT, intact, target=Target("value", "=", large + SMALL_BATCHES))]


def confinement() -> list[str]:
    """A command that runs the rest of its command line under the limits."""
    if not shutil.which("unshare"):
        raise UnavailableError("a private /dev/shm needs the unshare command")
    for flags in ("-m", "-rm"):  # the first needs root, and the second user namespaces
        wrapper = ["unshare", flags, "sh", "-c", CONFINE, "sh"]
        probe = subprocess.run([*wrapper, "true"], capture_output=True, text=True)
        if probe.returncode == 0:
            return wrapper
    raise UnavailableError(f"cannot make a private /dev/shm here ({probe.stderr.strip()})")


def trial(contestant: str, large_batches: int) -> Values:
    limits = shutil.disk_usage("/dev/shm").total, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if limits != (SHM_BYTES, DESCRIPTORS):
        raise AssertionError(f"the limits on /dev/shm and descriptors are not in force: they are {limits}")
    intact = 0
    for source, size, count in (sources.Ready(), 256, large_batches), (sources.Tiny(), 1024, SMALL_BATCHES):
        with prepare(contestant)(source, size) as loader:
            kept = list(itertools.islice(loader, count))
        for number, batch in enumerate(kept):
            verify(batch, source, number * size, size)
            intact += 1
    return {INTACT: intact}
