"""Keeps native thread pools from multiplying by the number of executors."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from stoker_protocol.system import launchers

# Its import sets this, which in the trainer would hide the error for two OpenMP libraries.
_DUPLICATES = "KMP_DUPLICATE_LIB_OK"
_was_set = _DUPLICATES in os.environ
import threadpoolctl  # noqa: E402

if not _was_set:
    os.environ.pop(_DUPLICATES, None)

_OPENMP = "OMP_NUM_THREADS"
_BY_LIBRARY = {"openblas": "OPENBLAS_NUM_THREADS", "mkl": "MKL_NUM_THREADS", "blis": "BLIS_NUM_THREADS"}
_OPENCV = "OPENCV_FOR_THREADS_NUM"
_ALL = (_OPENMP, _OPENCV, "NUMEXPR_NUM_THREADS", "RAYON_NUM_THREADS", *_BY_LIBRARY.values())
_OMP_PAUSE_HARD = 2
_MAY_HAVE_A_POOL = re.compile(rb"blas|omp|mkl|blis")


class _Loaded(threadpoolctl.ThreadpoolController):  # type: ignore[misc]
    """Its base takes a close look at each of hundreds of libraries, which takes as long as a fork."""

    def _load_libraries(self) -> None:
        if not hasattr(self, "_make_controller_from_path"):
            super()._load_libraries()
            return
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            if (
                b" r-xp " in line
                and _MAY_HAVE_A_POOL.search(line, line.rfind(b"/"))
                and b" /" in line
                and not line.endswith(b"(deleted)")
            ):
                self._make_controller_from_path(os.fsdecode(line[line.index(b" /") + 1 :]))


def defaults(env: Mapping[str, str]) -> dict[str, str]:
    """What to add to `env` so that libraries start one thread, or as many as the user gave OpenMP."""
    return {name: str(_count(env, _OPENMP)) for name in _ALL if name not in env}


def within(cores: int, executors: int, asked: Mapping[str, str]) -> dict[str, str]:
    """What to add to `asked`, a job's own variables, so that its executors' threads fit into `cores`.

    Launchers and their scripts set these for a whole rank. Without a launcher, the user has chosen them.
    """
    if launchers.placement().launcher is None or _OPENMP in asked:
        return {}
    most = max(1, cores // executors)
    return {name: str(most) for name in _ALL if name not in asked and _count(os.environ, name) > most}


def limit_loaded() -> None:
    """Applies the environment to the libraries that read it before it was set."""
    os.environ.setdefault(_DUPLICATES, "True")
    for library in _Loaded().lib_controllers:
        count = _count(os.environ, _BY_LIBRARY.get(library.internal_api, _OPENMP))
        if count == 1 and library.internal_api == "openblas" and library.threading_layer == "pthreads":
            # Its own setter would first start a thread for each core again, and those spin.
            with contextlib.suppress(ValueError):
                ctypes.c_int.in_dll(_opened(library.filepath), "blas_cpu_number").value = 1
        if library.get_num_threads() != count:
            library.set_num_threads(count)
    for module, setter, name in (("torch", "set_num_threads", _OPENMP), ("cv2", "setNumThreads", _OPENCV)):
        if set_threads := getattr(sys.modules.get(module), setter, None):
            set_threads(_count(os.environ, name))


def before_fork(env: Mapping[str, str]) -> None:
    """OpenCV and GNU OpenMP wait for ever, in a fork, for the threads of their parent's pool. End those
    pools first; they start again when they are needed. OpenMP with one thread never asks for its pool.
    """
    opencv = sys.modules.get("cv2")
    if opencv and hasattr(opencv, "getNumThreads") and (count := opencv.getNumThreads()) > 1:
        opencv.setNumThreads(1)
        opencv.setNumThreads(count)
    if _count(env, _OPENMP) > 1:
        for library in threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers:
            if pause := getattr(_opened(library.filepath), "omp_pause_resource_all", None):
                pause(_OMP_PAUSE_HARD)


def _opened(path: str) -> ctypes.CDLL:
    return ctypes.CDLL(path, os.RTLD_NOLOAD)


def _count(env: Mapping[str, str], name: str) -> int:
    value = env.get(name, "").partition(",")[0].strip()
    return max(1, int(value)) if value.isdecimal() else 1
