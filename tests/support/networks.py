"""What stands between a trainer and its workers in these tests: a proxy, a hosts file, network namespaces."""

import contextlib
import os
import socket
import subprocess
import threading

import pytest
from coordination import wait_until

ANOTHER_PYTHON = {"sitecustomize.py": "import platform; platform.python_version = lambda: '3.99.1'"}


@contextlib.contextmanager
def closed_port():
    """A loopback endpoint that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield "{}:{}".format(*holder.getsockname())


class Proxy(contextlib.ExitStack):
    """A worker's two ports, offered on another loopback address. It records what passes.

    `tamper(chunk)` may change what the worker sends on the data connection. With `data=False` the data port
    is closed, as by a firewall.
    """

    HOST = "127.0.0.2"

    def __init__(self, worker, tamper=bytes, data=True):
        super().__init__()
        self.address = f"tcp://{self.HOST}:{worker.port}"
        self.to_worker, self.to_trainer = bytearray(), bytearray()
        self._listeners, self._acceptors, self._connections, self._pumps = [], [], [], []
        self.callback(self._end, self._connections, self._pumps)
        self.callback(self._end, self._listeners, self._acceptors)
        self._offer(worker.port, bytes)
        if data:
            self._offer(worker.listening["data_port"], tamper)

    def cut(self):
        """Break the connections that are open now."""
        self._shut(list(self._connections))

    def _offer(self, port, tamper):
        self._listeners.append(socket.create_server((self.HOST, port)))
        self._run(self._acceptors, self._accept, self._listeners[-1], port, tamper)

    def _accept(self, listener, port, tamper):
        with contextlib.suppress(OSError):
            while True:
                self._connections.append(trainer := listener.accept()[0])
                self._connections.append(worker := socket.create_connection(("127.0.0.1", port)))
                self._run(self._pumps, self._pump, trainer, worker, bytes, self.to_worker)
                self._run(self._pumps, self._pump, worker, trainer, tamper, self.to_trainer)

    def _pump(self, source, target, change, record):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(1 << 18):
                record += chunk
                target.sendall(change(chunk))
        self._shut([source, target])

    @staticmethod
    def _run(threads, function, *args):
        threads.append(threading.Thread(target=function, args=args, daemon=True))
        threads[-1].start()

    @staticmethod
    def _shut(sockets):
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _end(self, sockets, threads):
        self._shut(sockets)
        for thread in threads:
            thread.join()
        for each in sockets:
            each.close()


def require(*command):
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"needs root, util-linux and iproute2 to make a namespace: {error}")


class Names:
    """A hosts file. A command under `prefix` looks names up there, and nowhere else."""

    def __init__(self, folder):
        self._hosts, switch = folder / "hosts", folder / "nsswitch.conf"
        switch.write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._hosts.touch()
        mounts = 'mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/nsswitch.conf && shift && exec "$@"'
        self.prefix = (
            "env",
            "RESOLV_MULTI=on",
            "unshare",
            "--mount",
            "sh",
            "-c",
            mounts,
            self._hosts,
            switch,
        )
        require(*self.prefix, "true")

    def point(self, name, *hosts):
        """One write of a fixed size, so that no look-up sees half a file."""
        with self._hosts.open("r+") as file:
            file.write("".join(f"{host} {name}\n" for host in hosts).ljust(512, "\n"))


class Host(contextlib.ExitStack):
    """A network namespace with no way out but what `link` makes. Commands under `prefix` run in it."""

    def __init__(self):
        super().__init__()
        require(
            "unshare", "--net", "ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"
        )
        holder = self.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
        self.callback(holder.kill)
        self.pid = holder.pid
        namespace = f"/proc/{self.pid}/ns/net"
        wait_until(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"), "a network namespace")
        self.prefix = ("nsenter", f"--net={namespace}")
        self.ip("link set lo up")
        if os.environ.get("STOKER_TRANSPORT") == "ucx":  # which looks for devices in /sys
            self.prefix += ("unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh")

    def ip(self, command):
        subprocess.run([*self.prefix, "ip", *command.split()], check=True)

    def link(self, other, number):
        """Join the two by a cable whose far end is called `uplink`, and return the address of that end."""
        near, far = f"192.0.2.{4 * number + 1}", f"192.0.2.{4 * number + 2}"
        self.ip(f"link add name cable{number} type veth peer name uplink netns {other.pid}")
        for host, device, address in ((self, f"cable{number}", near), (other, "uplink", far)):
            host.ip(f"address add {address}/30 dev {device}")
            host.ip(f"link set {device} up")
        return far
