"""Trainers that run the scripts of programs/ on this machine, in the tests' own environment."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from urllib.parse import urlsplit

from kube import PATIENCE, eventually, run

PROGRAMS = Path(__file__).parent / "programs"


class Program:
    """Python with these arguments. Of Stoker's variables it has only those in `env`."""

    def __init__(self, *arguments, env, prefix=(), **options):
        self._name = " ".join(map(str, arguments))
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("STOKER_")}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                cwd=PROGRAMS,
                env=inherited | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **options,
            )

    @property
    def log(self):
        return self._log.read_text()

    def reports(self):
        return [json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{")]

    def reports_while_running(self):
        assert self._process.poll() is None, self.log
        return self.reports()

    def ends(self, status=0):
        eventually(lambda: self._process.poll() is not None, f"{self._name} to end")
        assert self._process.returncode == status, self.log
        return self

    def close(self):
        self._process.kill()
        self._process.wait()
        print(f"{self._name}:", *[line for line in self.log.splitlines() if line[:1] != "{"], sep="\n")
        self._folder.cleanup()


class CutOffProgram(Program):
    """One in a network namespace of its own, whose only way out is a relay to the kubeconfig's API server."""

    def __init__(self, *arguments, env):
        (cluster,) = json.loads(Path(env["KUBECONFIG"]).read_text())["clusters"]
        server = urlsplit(cluster["cluster"]["server"])
        self._server = server.hostname, server.port or 443
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                launcher = "unshare", "--map-root-user", "--net", sys.executable, "only_one_address.py"
                prefix = *launcher, *map(str, (theirs.fileno(), *self._server))
                super().__init__(*arguments, env=env, prefix=prefix, pass_fds=[theirs.fileno()])
            ours.settimeout(PATIENCE)
            _, listeners, _, _ = socket.recv_fds(ours, 1, 1)
        assert listeners, self.log
        self._listener = socket.socket(fileno=listeners[0])
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        super().close()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):  # once it is closed
            while True:
                threading.Thread(target=self._relay, args=self._listener.accept()[:1], daemon=True).start()

    def _relay(self, inside):
        with inside, socket.create_connection(self._server) as outside:
            back = threading.Thread(target=copy, args=(outside, inside), daemon=True)
            back.start()
            copy(inside, outside)
            back.join()


def copy(source, sink):
    buffer = memoryview(bytearray(1 << 20))
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while size := source.recv_into(buffer):
            sink.sendall(buffer[:size])
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def write_kubeconfig(path, namespace, account):
    """The current cluster's, for a service account."""
    config = json.loads(run("kubectl", "config", "view", "--raw", "--minify", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", account).strip()}
    path.write_text(json.dumps(config))
    return str(path)
