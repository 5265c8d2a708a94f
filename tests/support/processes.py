"""What the tests can see of processes from outside. Only descendants of the test run are ever looked at."""

import collections
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
from coordination import PATIENCE, wait_until

PR_SET_CHILD_SUBREAPER = 36
LONG_LIVED = set()  # ids of the workers that several tests share


def adopt_orphans():
    """Keep a process among our descendants when its parent dies, so that a leak cannot hide under init."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl")


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def census():
    """The children of each process, and the zombies. It runs for every test, and psutil takes far longer."""
    children, zombies = collections.defaultdict(list), set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
            try:
                state, parent, _ = os.read(fd, 256).rpartition(b")")[2].split(maxsplit=2)
            finally:
                os.close(fd)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue
        children[int(parent)].append(pid)
        if state == b"Z":
            zombies.add(pid)
    return children, zombies


def lines_from(roots, children):
    return {pid for root in roots for pid in (root, *lines_from(children[root], children))}


def family(pid):
    """The process and all that descend from it."""
    return lines_from([pid], census()[0]) if psutil.pid_exists(pid) else set()


def descendants():
    """The live processes that the current test has started, and the receiver that it shares with others."""
    children, zombies = census()
    return lines_from(set(children[os.getpid()]) - LONG_LIVED, children) - zombies


@contextlib.contextmanager
def frozen(pid):
    """Stop the process and all that descend from it, as when their machine hangs."""

    def tell(pids, number):
        for each in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(each, number)

    tell([pid], signal.SIGSTOP)
    members = family(pid)
    tell(members, signal.SIGSTOP)
    try:
        yield
    finally:
        tell(members, signal.SIGCONT)


def command_line(pid):
    try:
        return " ".join(psutil.Process(pid).cmdline())
    except psutil.NoSuchProcess:
        return ""


def receivers():
    """One that is still starting has no name yet, but a fresh interpreter's has its script."""
    return [
        child.pid
        for child in psutil.Process().children()
        if "stoker/receiver" in command_line(child.pid)
        or child.as_dict(["name"])["name"] == "stoker-receiver"
    ]


def wait_for_exit(pids, timeout=PATIENCE):
    wait_until(lambda: not any(map(alive, pids)), f"processes {sorted(pids)} to end", timeout)


def reap_orphans():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def descriptors(pid="self"):
    """The process's open descriptors, as pairs of number and target."""
    found = set()
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.add((int(number), os.readlink(f"/proc/{pid}/fd/{number}")))
    return found


def mappings(containing="memfd:stoker", pid="self"):
    return {line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if containing in line}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


class Script:
    """A training script in an interpreter and a process group of its own.

    It starts with `np`, `stoker`, `sources` and the test's `journal` defined, and with its address space
    capped, so that a missing limit in the loader cannot exhaust the machine's memory.
    """

    PRELUDE = """\
        import os, resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
        import numpy as np
        import coordination, sources, stoker
        journal = coordination.Journal({directory!r})
    """

    def __init__(self, path, code, env, prefix=()):
        path.write_text(
            textwrap.dedent(self.PRELUDE.format(directory=str(path.parent))) + textwrap.dedent(code)
        )
        self._stdout, self._stderr = path.with_suffix(".out"), path.with_suffix(".err")
        search_path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(search_path), **env}
        env.pop("PYTHONUNBUFFERED", None)
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, path],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=env,
                cwd=path.parent,
                start_new_session=True,
            )

    @property
    def stderr(self):
        return self._stderr.read_text()

    def wait(self, timeout=2 * PATIENCE):
        return self.process.wait(timeout)

    def output(self):
        """What the script printed, once it has ended well."""
        assert self.wait() == 0, self.stderr
        return self._stdout.read_text().strip()

    def kill(self):
        self.process.kill()
        self.process.wait()
