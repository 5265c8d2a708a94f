"""Python environments for tests of shipped packages: made-up distributions, and a Python that lacks real
ones."""

import hashlib
import shutil
import sysconfig
import textwrap
import venv
from pathlib import Path

import numpy as np


def install(site, name, files, *, version="1.0", requires=(), tag="py3-none-any", extra=None):
    """As pip would, in place of any other version. `extra` are further files of its .dist-info."""
    for old in site.glob(f"{name}-*.dist-info"):
        shutil.rmtree(old)
    info = f"{name}-{version}.dist-info"
    metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    described = {"METADATA": "\n".join(metadata), "WHEEL": f"Tag: {tag}\n", **(extra or {})}
    record = [f"{info}/RECORD,,"]
    for path, content in (files | {f"{info}/{each}": text for each, text in described.items()}).items():
        data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_bytes(data)
        record.append(f"{path},sha256={hashlib.sha256(data).hexdigest()},{len(data)}")
    (site / info / "RECORD").write_text("\n".join(record))


def python_without(folder, *hidden):
    """A `prefix` for a Worker, and its site-packages, which has all of ours but what begins with `hidden`."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for entry in Path(np.__file__).parents[1].iterdir():
        if not entry.name.startswith(hidden) and entry.suffix != ".pth":
            (site / entry.name).symlink_to(entry)
    return ("sh", "-c", 'shift; exec "$0" "$@"', str(folder / "bin/python")), site


def disk_used(folder):
    """In bytes, with each file once however many names it has."""
    found = [path.lstat() for path in folder.rglob("*")]
    return sum({each.st_ino: each.st_blocks * 512 for each in found}.values())
