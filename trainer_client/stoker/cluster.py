"""`stoker.connect`, and the Cluster that it returns."""

import contextlib
import itertools
import logging
import os
import select
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self

from msgspec.structs import asdict

from stoker.launch import receiver_handle, start_method
from stoker.launch.cluster_options import ClusterOptions, check_cluster
from stoker.launch.snapshot import JobPlan
from stoker.logs import log
from stoker.receiver.messages import AdminRequest, Answer, OpenCluster
from stoker.reporting import error_text
from stoker_protocol import arguments, sources
from stoker_protocol.errors import ClusterError
from stoker_protocol.messages.tasks import Notice
from stoker_protocol.net import addresses
from stoker_protocol.system import signals
from stoker_protocol.system.channel import Hangup

_LONG_WAIT_SECONDS = 10.0


@dataclass(frozen=True)
class JobInfo:
    """A job on a worker. `age` is in seconds, and `memory` in bytes."""

    name: str
    digest: str
    ready: bool
    age: float
    loaders: int
    memory: int
    preloaded: bool


@dataclass(frozen=True)
class WorkerInfo:
    address: str
    name: str
    version: str
    python: str
    executors: int
    draining: bool
    jobs: list[JobInfo]
    compiled: bool | None = None  # whether it has the compiled loops; None from a worker of release 0.1


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    transport: Literal["auto", "zmq", "ucx"] = "auto",
    encrypt: bool = False,
    ship: Iterable[str] = (),
    timeout: float = 60,
    outage_timeout: float = 900,
) -> "Cluster":
    """Returns once one worker has answered. docs/cluster.md has the details.

    Args:
        address: `tcp://host:port[,host:port]`, `dns://name:port`, `k8s://namespace/service`, `ipc://path`
            or `node`; else `STOKER_ADDRESS`.
        token: By default `STOKER_TOKEN`, or the content of the file `STOKER_TOKEN_FILE`, or else
            under `k8s://` the release's Secret.
        transport: How batches travel between machines; see docs/transports.md.
        encrypt: Encrypt batches too, and not only code and control.
        ship: Further modules to send with a job. An installed one replaces the version on the workers.
        timeout: Seconds to wait for the first worker.
        outage_timeout: Seconds that a loader waits with no worker left.
    """
    if address is None and not (address := os.environ.get("STOKER_ADDRESS")):
        raise ValueError("address is missing, and STOKER_ADDRESS is not set")
    given = {"token": token, "transport": transport, "encrypt": encrypt, "ship": ship, "timeout": timeout}
    cluster = Cluster(check_cluster("address", address, outage_timeout=outage_timeout, **given))  # type: ignore[arg-type]
    try:
        cluster._request("connect")
    except BaseException:
        cluster.close()
        raise
    return cluster


class Cluster:
    """Workers on other machines, for `Loader(cluster=...)`. Get one from `connect`."""

    def __init__(self, options: ClusterOptions) -> None:
        self._options = options
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._owner = os.getpid()
        with receiver_handle.lock:
            self._receiver = receiver_handle.acquire(
                may_fork=start_method.fork_is_safe(), cluster=options.settings
            )
            self._id = self._receiver.new_id()
            self._channel = self._receiver.open_channel(
                OpenCluster(self._id, options.settings), Answer | Notice
            )
        self._finalizer = weakref.finalize(self, _close, self._owner, self._channel, self._receiver)

    @property
    def address(self) -> str:
        return addresses.shown(self._options.settings.address)

    def workers(self) -> list[WorkerInfo]:
        """Those that answer, by address."""
        return workers_in(self._request("workers"))

    def warm(
        self,
        source: Any,
        *,
        key: str | None = None,
        collate: str | Callable[[Any], Any] = "stack",
        worker_init: Callable[[], object] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Sets the job up on every worker that answers, and waits. The arguments are a Loader's."""
        self._request_with_job("warm", source, key, collate, worker_init, env)

    def evict(
        self,
        source: Any,
        *,
        key: str | None = None,
        collate: str | Callable[[Any], Any] = "stack",
        worker_init: Callable[[], object] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> int:
        """Drops the job, and returns how many workers had it. Loaders that use it go on."""
        answer = self._request_with_job("evict", source, key, collate, worker_init, env)
        return sum(worker.status.evicted for worker in answer.workers)

    def close(self) -> None:
        """Loaders that were made from it go on until they are closed."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<stoker.Cluster {self.address!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stoker.Cluster cannot be pickled or copied, since it holds the token")

    def _open_options(self) -> ClusterOptions:
        if not self._finalizer.alive:
            raise ClusterError(f"the cluster {self.address} is closed")
        return self._options

    def _request_with_job(
        self, verb: str, source: Any, key: Any, collate: Any, worker_init: Any, env: Any
    ) -> Answer:
        if not isinstance(source, sources.Factory):
            sources.describe(source, measure=False)
        job = sources.job_of(source, collate, worker_init, env)
        key, name = None if key is None else arguments.text("key", key), sources.name_of(source)
        with receiver_handle.lock:
            plan = JobPlan(job, key, start_method.choose("cluster", job), name, self._open_options().ship)
            handle = self._receiver.job_for(plan, fresh=False)
        try:
            return self._request(verb, handle.id, name)
        finally:
            self._receiver.release_job(handle)

    def _request(self, verb: str, job: int | None = None, name: str = "") -> Answer:
        with self._lock:
            self._open_options()
            if os.getpid() != self._owner:
                raise ClusterError(
                    f"the cluster {self.address} belongs to the process that connected, not to a fork"
                )
            request = AdminRequest(self._id, next(self._ids), verb, job)
            poller, started = select.poll(), time.monotonic()
            poller.register(self._channel, select.POLLIN)
            with contextlib.suppress(Hangup, OSError):
                self._receiver.send(request)  # behind its job, on the control channel
                while True:
                    if not poller.poll(1000 * max(_LONG_WAIT_SECONDS, time.monotonic() - started)):
                        what = "set-up on the workers" if verb == "warm" else "the workers"
                        log(
                            logging.WARNING,
                            name or self.address,
                            f"has waited {time.monotonic() - started:.0f} s for {what}",
                        )
                        continue
                    for message in self._channel.receive()[0]:
                        if isinstance(message, Notice):
                            log(message.level, name, message.text)
                        elif message.id == request.id and message.failure:
                            raise error_text.error_of(name, message.failure, None)
                        elif message.id == request.id:
                            return message  # type: ignore[no-any-return]
            raise ClusterError(
                f"the cluster {self.address} was closed, or its receiver process has died: connect again"
            )


def options_of(name: str, cluster: Any, **for_an_address: Any) -> ClusterOptions:
    """Of a Cluster or an address. `name` is what that was called."""
    if isinstance(cluster, Cluster):
        return cluster._open_options()
    return check_cluster(name, cluster, **for_an_address)


def workers_in(answer: Answer) -> list[WorkerInfo]:
    return [
        WorkerInfo(
            address=worker.address,
            name=worker.welcome.name,
            version=worker.welcome.release,
            python=worker.welcome.python,
            executors=worker.welcome.executors,
            draining=worker.draining,
            jobs=[JobInfo(**asdict(job)) for job in worker.status.jobs],
            compiled=worker.welcome.compiled,
        )
        for worker in sorted(answer.workers, key=lambda worker: worker.address)
    ]


def _close(owner: int, channel: Any, receiver: receiver_handle.ReceiverHandle) -> None:
    if os.getpid() == owner:
        with signals.deferred():
            channel.hang_up()
            channel.close()
            receiver.release()
