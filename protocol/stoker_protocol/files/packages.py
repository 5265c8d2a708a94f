"""Imports the optional packages, or says what to install."""

import importlib
import sys
from types import ModuleType

from stoker_protocol.files.description import BadFile, quoted

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def missing(package: str, path: str) -> BadFile:
    return BadFile(f"reading {quoted(path)} needs the package {package}: run pip install 'stoker[files]'")


def imported(module: str, path: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise missing(module, path) from None
