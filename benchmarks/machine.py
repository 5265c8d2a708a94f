"""The hardware and versions that the figures belong to."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil


def describe() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    packages = {name: version(name) for name in ("stoker", "torch", "numpy", "pillow", "pandas")}
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "kernel": platform.release(),
        "load_before": round(os.getloadavg()[0], 2),
        "versions": {"python": platform.python_version(), **packages},
    }
