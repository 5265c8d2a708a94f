"""The hardware and versions that the figures belong to."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil


def gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return re.findall(r"^GPU \d+: (.+) \(UUID", listed, re.MULTILINE)


def describe() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    packages = {name: version(name) for name in ("stoker", "torch", "numpy", "pillow", "pandas")}
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "gpus": gpus(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "kernel": platform.release(),
        "load_before": round(os.getloadavg()[0], 2),
        "compiled": importlib.util.find_spec("stoker_worker._rows") is not None,
        "versions": {"python": platform.python_version(), **packages},
    }
