"""Two network namespaces joined by a shaped veth pair. They have no names, and go with their processes."""

import contextlib
import shutil
import subprocess
from collections.abc import Iterator, Sequence

import psutil

from benchmarks.runner import UnavailableError

NEAR, FAR = "10.0.0.1", "10.0.0.2"
# The bucket holds 2 ms of traffic: enough to ride out a late timer, too little to add to the rate.
SHAPE = "tbf rate 1gbit burst 256kb latency 20ms"


def isolation() -> list[str]:
    """A command that runs the rest of its command line in a new namespace, where `shaped_link` works."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc") if not shutil.which(tool)]:
        raise UnavailableError(f"a shaped link needs these commands: {', '.join(missing)}")
    rehearsal = f"ip link add name near type veth peer name far && tc qdisc add dev near root {SHAPE}"
    for wrapper in ["unshare", "-n"], ["unshare", "-rn"]:  # as root, or else with user namespaces
        probe = subprocess.run([*wrapper, "sh", "-c", rehearsal], capture_output=True, text=True)
        if probe.returncode == 0:
            return wrapper
    raise UnavailableError(f"cannot shape a link between network namespaces here ({probe.stderr.strip()})")


@contextlib.contextmanager
def shaped_link() -> Iterator[list[str]]:
    """Make this process the host NEAR, and yield a command that runs the rest of its command line on FAR."""
    if any(interface.isup for interface in psutil.net_if_stats().values()):
        raise RuntimeError("this trial changes its network, so it needs a new one: run it under `unshare -n`")
    hold = ["unshare", "-n", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise RuntimeError("cannot make the second namespace")
        on_far = ["nsenter", "--target", str(holder.pid), "--net"]
        run([], f"ip link add name near type veth peer name far netns {holder.pid}")
        for wrapper, device, host in ([], "near", NEAR), (on_far, "far", FAR):
            run(wrapper, "ip link set dev lo up")
            run(wrapper, f"ip address add {host}/30 dev {device}")
            run(wrapper, f"tc qdisc add dev {device} root {SHAPE}")
            run(wrapper, f"ip link set dev {device} up")
        yield on_far


def run(wrapper: Sequence[str], command: str) -> None:
    subprocess.run([*wrapper, *command.split()], check=True)
