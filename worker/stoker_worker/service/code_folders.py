"""Where shipped code lies. A killed worker leaves its folder, and the next one to start removes it."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

_PREFIX = "stoker-worker-"
_JUST_MADE_SECONDS = 10


class CodeFolders:
    def __init__(self) -> None:
        remove_stale()
        self._root, self._held = _new_root()

    def root(self) -> Path:
        if not os.fstat(self._held).st_nlink or not self._root.exists():  # the temporary folder was cleaned
            stale, (self._root, self._held) = self._held, _new_root()
            os.close(stale)
        return self._root

    def make(self, name: str) -> Path:
        folder = self.root() / name
        folder.mkdir()
        return folder

    def close(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        os.close(self._held)


def remove_stale() -> None:
    for stale in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            found = stale.lstat()
            if found.st_uid == os.geteuid() and time.time() - found.st_mtime > _JUST_MADE_SECONDS:
                os.close(_lock(stale))
                shutil.rmtree(stale)


def _new_root() -> tuple[Path, int]:
    os.makedirs(tempfile.gettempdir(), exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix=_PREFIX))
    return root, _lock(root)


def _lock(folder: Path) -> int:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd
