"""This process's clients of stores, and the threads that serve them.

They run on an event loop of their own and not on fsspec's, so that all of it can be ended, and so that a fork
shares nothing with what the trainer has opened.
"""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from stoker_protocol.files.description import BadFile, Files, is_http, quoted, scheme_of
from stoker_protocol.files.packages import imported, missing

T = TypeVar("T")

REQUESTS_AT_ONCE = 32
TIMEOUT_SECONDS = 60.0

_PACKAGES = {
    **dict.fromkeys(("http", "https"), "aiohttp"),
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
}


def package_of(path: str) -> str | None:
    return _PACKAGES.get(scheme_of(path))


def driver_of(path: str) -> Any:
    fsspec, package = imported("fsspec", path), package_of(path)
    if package == "gcsfs":  # its default class also speaks gRPC, which does not survive a fork
        return imported(package, path).core.GCSFileSystem
    try:
        return fsspec.get_filesystem_class(scheme_of(path))
    except ImportError as error:
        if package:
            raise missing(package, path) from None
        raise BadFile(f"reading {quoted(path)} needs another package: {error}") from None
    except ValueError:
        raise BadFile(f"{quoted(path)} has a scheme that fsspec does not know") from None


class Connections:
    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(REQUESTS_AT_ONCE, "stoker-files")
        self._clients: dict[tuple[Any, str], Any] = {}
        self._lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="stoker-files-loop", daemon=True)
        self._thread.start()

    def client(self, files: Files, path: str) -> Any:
        driver = driver_of(path)
        options = {**driver._get_kwargs_from_urls(path), **files.storage_options}
        key = driver, repr(options)
        with self._lock:
            if key not in self._clients:
                self._clients[key] = self._connect(driver, options, path)
            return self._clients[key]

    def run(self, request: Coroutine[Any, Any, T]) -> T:
        timed = asyncio.wait_for(request, TIMEOUT_SECONDS)
        return asyncio.run_coroutine_threadsafe(timed, self._loop).result()

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        for finalizer in self.finalizers():
            with contextlib.suppress(Exception):
                finalizer()
        self.run(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def finalizers(self) -> list[Any]:
        """fsspec's clients have no `close`: each ends its sessions in a finalizer."""
        references = (each for client in self._clients.values() for each in weakref.getweakrefs(client))
        callbacks = (getattr(each, "__callback__", None) for each in references)
        return [each for each in callbacks if isinstance(each, weakref.finalize)]

    def _connect(self, driver: Any, options: dict[str, Any], path: str) -> Any:
        options |= {"skip_instance_cache": True, "use_listings_cache": False}
        if driver.async_impl:
            options |= {"loop": self._loop, "asynchronous": False}
        if is_s3 := package_of(path) == "s3fs":
            options["config_kwargs"] = {
                "max_pool_connections": REQUESTS_AT_ONCE,
                **options.get("config_kwargs", {}),
            }
        client = driver(**options)
        if is_s3 or is_http(path):  # or each of the first requests would open a session
            self.run(client.set_session())
        return client


_lock = threading.Lock()
_current: Connections | None = None
_inherited: list[Connections] = []


def connections() -> Connections:
    global _current
    with _lock:
        _current = _current or Connections()
        return _current


def disconnect() -> None:
    """Ends the threads and connections, which come back when needed. No other thread may be using a store."""
    global _current
    with _lock:
        ending, _current = _current, None
    if ending:
        ending.close()


def _after_fork() -> None:
    """The parent's sockets are never closed here: that would take them out of the epoll set that both
    share."""
    global _current, _lock
    if _current:
        _inherited.append(_current)
        for finalizer in _current.finalizers():
            finalizer.detach()
    _current, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
