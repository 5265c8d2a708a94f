"""UCXX's low-level interface, and the few calls of UCX itself that it has no binding for."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from stoker_protocol.ring import memfd
from stoker_protocol.system.loop import Post

# What the user has set comes first.
DEFAULTS = {
    "UCX_RNDV_THRESH": "8192",  # anything larger waits for its place, and is not buffered
    "UCX_MAX_RNDV_RAILS": "1",
    "UCX_TCP_TX_SEG_SIZE": "1M",
    "UCX_TCP_RX_SEG_SIZE": "1M",
    "UCX_TCP_TX_BUFS_GROW": "2",
    "UCX_TCP_RX_BUFS_GROW": "2",
    "UCX_TCP_CONN_NB": "y",  # or a firewall would stop a whole thread
    "UCX_MM_ERROR_HANDLING": "y",  # or shared memory is never chosen
    "UCX_MM_SEG_SIZE": "60K",
    "UCX_MM_FIFO_SIZE": "128",
    "UCX_MM_RX_BUFS_GROW": "128",
    "UCX_MODULES": "^cuda,gdrcopy,rocm,gda",  # the ring is host memory
    "UCX_MEMTYPE_CACHE": "n",
    "UCX_ERROR_SIGNALS": "",
    "UCX_DEBUG_SIGNO": "0",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_LEVEL": "error",
    "UCX_LOG_FILE": "stderr",
    "OPENBLAS_NUM_THREADS": "1",  # UCXX imports NumPy
}
_RDMA = re.compile(r" (rc_\w+|dc_\w+|srd)/")
_ADDRESS_AND_LENGTH = 1 | 2  # of ucp_mem_map_params_field
_TRANSPORTS = 8  # of ucp_ep_attr_field
_MAX_THREADS = 64

_loading = threading.Lock()


class UcxError(Exception):
    pass


def load() -> Any:
    """`ucxx._lib.libucxx`. Only for a process that never forks without exec."""
    with _loading:
        return _load()


@functools.cache
def _load() -> Any:
    for name, value in DEFAULTS.items():
        if name not in os.environ:
            os.putenv(name, value)  # not into os.environ, from which jobs get their variables
    with contextlib.suppress(ModuleNotFoundError):  # conda's UCXX has no such package, and needs none
        importlib.import_module("libucxx").load_library()
    spec = importlib.util.find_spec("ucxx") if "ucxx" not in sys.modules else None
    if spec:
        # A bare package, since the real one changes os.environ and opens every GPU.
        package = sys.modules["ucxx"] = types.ModuleType("ucxx")
        package.__path__, package.__spec__ = list(spec.submodule_search_locations or ()), spec
    return importlib.import_module("ucxx._lib.libucxx")


def array(view: memoryview) -> Any:
    return sys.modules["ucxx._lib.arr"].Array(view)


@functools.cache
def _ucp() -> ctypes.CDLL:
    return ctypes.CDLL("libucp.so.0")  # the one that is loaded


class _MemoryParameters(ctypes.Structure):
    _fields_ = (
        ("field_mask", ctypes.c_uint64),
        ("address", ctypes.c_void_p),
        ("length", ctypes.c_size_t),
        ("rest", ctypes.c_char * 64),
    )


class _Transport(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _EndpointAttributes(ctypes.Structure):
    _fields_ = (
        ("field_mask", ctypes.c_uint64),
        ("name_and_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("transports", ctypes.POINTER(_Transport)),
        ("count", ctypes.c_uint),
        ("entry_size", ctypes.c_size_t),
        ("rest", ctypes.c_char * 64),
    )


def transports_of(endpoint: Any) -> str:
    """Such as "rc_mlx5/mlx5_0:1, tcp/eth0"."""
    found = (_Transport * _MAX_THREADS)()
    asked = _EndpointAttributes(_TRANSPORTS, b"", found, _MAX_THREADS, ctypes.sizeof(_Transport))
    if _ucp().ucp_ep_query(ctypes.c_void_p(endpoint.handle), ctypes.byref(asked)):
        return "unknown"
    return ", ".join(dict.fromkeys(f"{t.name.decode()}/{t.device.decode()}" for t in found[: asked.count]))


class Context:
    """UCXX's contexts take no locks, so each belongs to the one thread that `post` leads to."""

    def __init__(self, post: Post) -> None:
        self.ucxx = ucxx = load()
        self._post = post
        self._context = ucxx.UCXContext({}, (ucxx.Feature.TAG, ucxx.Feature.WAKEUP))
        self._handle = ctypes.c_void_p(self._context.handle)
        self._registered: set[int] = set()  # addresses

    @property
    def has_rdma(self) -> bool:
        return bool(_RDMA.search(self._context.info))

    def new_worker(self) -> Any:
        worker = self.ucxx.UCXWorker(self._context)
        worker.init_blocking_progress_mode()
        return worker

    def register(self, view: memoryview) -> None:
        """The whole mapping that `view` lies in, until it is unmapped. Transfers find it in UCX's cache."""
        address, size = memfd.extent(view)
        if address in self._registered:
            return
        memory, parameters = ctypes.c_void_p(), _MemoryParameters(_ADDRESS_AND_LENGTH, address, size)
        if _ucp().ucp_mem_map(self._handle, ctypes.byref(parameters), ctypes.byref(memory)):
            raise UcxError(f"cannot register {size >> 10:,} KiB: raise `ulimit -l`, or grant IPC_LOCK")
        self._registered.add(address)
        unregister: Callable[[], None] = functools.partial(_ucp().ucp_mem_unmap, self._handle, memory)
        weakref.finalize(view.obj, self._gone, address, unregister).atexit = False

    def _gone(self, address: int, unregister: Callable[[], None]) -> None:
        """In any thread, before the address can be mapped again."""
        self._registered.discard(address)
        self._post(unregister)
