"""Generated files, kept between runs in `stoker-benchmarks` under XDG_CACHE_HOME. It is safe to delete."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path


def folder(name: str, build: Callable[[Path], object], root: Path | None = None) -> Path:
    """`build` fills it, unless an earlier run has. So `name` must change with what `build` writes."""
    root = root or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stoker-benchmarks")
    if not (root / name).is_dir():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as partial:
            made = Path(partial, name)
            made.mkdir()
            build(made)
            made.rename(root / name)
    return root / name


def shard(folder: Path, number: int, extension: str) -> Path:
    return folder / f"{number:05}.{extension}"


def multiply(originals: Sequence[Path], folder: Path, count: int) -> None:
    """Makes `count` shards in `folder`, as hard links to the originals in turn."""
    folder.mkdir(exist_ok=True)
    for number in range(count):
        original = originals[number % len(originals)]
        os.link(original, shard(folder, number, original.suffix[1:]))
