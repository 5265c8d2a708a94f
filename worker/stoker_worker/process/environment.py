"""The variables that a job's processes get."""

import os
import sys

from stoker_protocol.net import auth
from stoker_worker.process import thread_pools

# So that a set of strings has one order in every fresh interpreter, on every worker.
SAME_HASHES = {"PYTHONHASHSEED": "0"}


def for_job(asked: dict[str, str]) -> dict[str, str]:
    """What to set on top of this process's environment, for a user who asked for `asked`."""
    no_gpu = {} if "CUDA_VISIBLE_DEVICES" in asked else {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    return no_gpu | thread_pools.defaults(os.environ | asked) | asked


def enter(env: dict[str, str]) -> None:
    """In a fork of the trainer, where libraries have read their variables already."""
    os.environ.update(env)
    sys.path[:0] = map(os.fsdecode, python_path(env))
    thread_pools.limit_loaded()
    if "JAX_PLATFORMS" in env and (config := getattr(sys.modules.get("jax"), "config", None)):
        config.update("jax_platforms", env["JAX_PLATFORMS"])
        if "jax_platform_name" in config.values:
            config.update("jax_platform_name", "")


def without_token() -> dict[str, str]:
    """This process's environment, as a worker's jobs may see it."""
    return {name: value for name, value in os.environ.items() if name not in auth.VARIABLES}


def encoded(env: dict[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in env.items()}


def python_path(env: dict[str, str]) -> list[bytes]:
    """The folders that a job's own variables put first on its import path."""
    entries = env.get("PYTHONPATH", "").split(os.pathsep)
    return [os.fsencode(os.path.abspath(entry)) for entry in entries if entry]


def import_path() -> list[bytes]:
    return [os.fsencode(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str)]
