"""A worker's life: listen, serve, drain."""

import contextlib
import gc
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from stoker_protocol.errors import AuthError, ClusterError
from stoker_protocol.messages import wire
from stoker_protocol.net import auth
from stoker_protocol.net.addresses import Endpoint
from stoker_protocol.system import machine
from stoker_protocol.system.loop import Loop
from stoker_protocol.version import RELEASE
from stoker_worker.process import memory_use
from stoker_worker.server.core import Server
from stoker_worker.service import metrics
from stoker_worker.service.health import Health
from stoker_worker.service.ipc import IpcListener
from stoker_worker.service.jobs import DEFAULT_DISK, Jobs
from stoker_worker.service.log import log
from stoker_worker.service.preload import Preload
from stoker_worker.service.tcp import TcpListener
from stoker_worker.service.worker_state import WorkerState

_COLLECT_SECONDS = 10.0
_DRAINING = (signal.SIGTERM, signal.SIGINT)


@dataclass(frozen=True)
class Config:
    listen: list[Endpoint]
    executors: int
    data_port: int
    metrics_port: int | None
    preload: list[str]
    memory: int
    idle_seconds: float
    drain_seconds: float
    compiled: bool  # the loops
    disk: int = DEFAULT_DISK
    packages: bool = True  # it takes those that trainers ship


class Service:
    """Raises ClusterError if it cannot listen. `closing` undoes all that it has opened."""

    def __init__(self, config: Config, closing: contextlib.ExitStack) -> None:
        tokens = auth.tokens()
        if not tokens and any(endpoint.port is not None for endpoint in config.listen):
            raise AuthError(f"a worker does not listen on TCP without a token. {auth.HOW_TO}")
        self._config = config
        loop = self._loop = Loop()
        self._stop_at: float | None = None
        self._announced = False
        self._watch_signals()
        server = Server(loop, config.memory // 4, config.memory)
        jobs = Jobs(
            loop,
            server,
            executors=config.executors,
            memory=config.memory,
            idle_seconds=config.idle_seconds,
            disk=config.disk,
            packages=config.packages,
        )
        closing.callback(self._serve_until, lambda: server.empty)
        closing.callback(jobs.close)
        self._worker = WorkerState(
            socket.gethostname(), server, jobs, config.executors, config.memory, config.compiled
        )
        self._health: Health | None = None
        self._listen(tokens, closing)
        jobs.templates.stand_by()
        if unkept := memory_use.unkept_bounds():
            log("unkept_bounds", "warning", text=unkept.text)
        self._preloads = [Preload(loop, jobs, target) for target in config.preload]
        for preload in self._preloads:
            closing.callback(preload.close)
        gc.freeze()  # which keeps collections short
        self._collect()
        self._tick()

    def serve(self) -> None:
        sessions = self._worker.sessions

        def drained() -> bool:
            stop_at = self._stop_at
            return stop_at is not None and (
                time.monotonic() >= stop_at or all(each.idle for each in sessions)
            )

        self._serve_until(drained)
        while sessions:
            sessions[-1].close("the worker is stopping")

    @property
    def has_trainers(self) -> bool:
        return bool(self._worker.sessions)

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        self._loop.later(seconds, action)

    def drain(self, **why: str) -> None:
        """`why` is for the log."""
        if self._worker.draining:
            return
        self._worker.draining = True
        self._stop_at = time.monotonic() + self._config.drain_seconds
        if self._health:
            self._health.not_ready = "draining"
        log("draining", "info", **why)
        for session in self._worker.sessions:
            session.drain()

    def _serve_until(self, done: Callable[[], bool]) -> None:
        """A fault in serving one trainer must not cost the others their warm jobs."""
        while True:
            try:
                self._loop.run(done)
                return
            except Exception:
                log("internal_error", "error", traceback=traceback.format_exc())

    def _listen(self, tokens: tuple[str, ...], closing: contextlib.ExitStack) -> None:
        config = self._config
        listeners: list[IpcListener | TcpListener] = []
        try:
            for endpoint in config.listen:
                where = f"{endpoint}" + (
                    f" and port {config.data_port}" if config.data_port and endpoint.port else ""
                )
                if endpoint.port is None:
                    listeners.append(IpcListener(self._loop, self._worker, endpoint, tokens))
                else:
                    listeners.append(
                        TcpListener(self._loop, self._worker, endpoint, config.data_port, tokens)
                    )
                closing.callback(listeners[-1].close)
            if config.metrics_port is not None:
                where = f"the metrics port {config.metrics_port}"
                hosts = [each.endpoint.host for each in listeners if isinstance(each, TcpListener)]
                first = metrics.take(self._worker, ready=False)
                self._health = Health(hosts[0] if hosts else "127.0.0.1", config.metrics_port, first)
        except OSError as error:
            raise ClusterError(f"cannot listen on {where}: {error.strerror or error}") from None
        for listener in listeners:
            log(
                "listening",
                address=str(listener.endpoint),
                data_port=getattr(listener, "data_port", None),
                metrics_port=self._health and self._health.server_address[1],
                executors=config.executors,
                version=RELEASE,
                compiled=config.compiled,
            )

    def _tick(self) -> None:
        self._loop.later(wire.PING_SECONDS, self._tick)
        worker = self._worker
        for session in list(worker.sessions):
            session.ping()
        worker.usage.tick(time.monotonic(), worker.server.running(), worker.executors)
        warm = all([preload.warm for preload in self._preloads])  # noqa: C419 (each notes what it sees)
        if self._health:
            self._health.beat = time.monotonic()
            self._health.not_ready = "draining" if worker.draining else None if warm else "preloading"
            self._health.readings = metrics.take(worker, ready=self._health.not_ready is None)
        if warm and not self._announced:
            self._announced = True
            log("ready")

    def _collect(self) -> None:
        """A closed session is a cycle of old objects, and Python would let hundreds of those pile up."""
        self._loop.later(_COLLECT_SECONDS, self._collect)
        gc.collect()

    def _watch_signals(self) -> None:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        for number in (
            *_DRAINING,
            signal.SIGUSR1,
            signal.SIGUSR2,
        ):  # Slurm sends those to a trainer's whole job
            signal.signal(number, lambda *_: None)
        self._loop.watch(reader, lambda _: self._on_signal(os.read(reader, 1)[0]))

    def _on_signal(self, number: int) -> None:
        if number not in _DRAINING:
            return
        if self._worker.draining:
            self._stop_at = 0.0
        self.drain(signal=signal.Signals(number).name)


def serve(config: Config) -> None:
    """Until a signal has drained the worker."""
    machine.allow_all_descriptors()
    with contextlib.ExitStack() as closing:
        Service(config, closing).serve()
    log("stopped")
