"""Whose code a module is: the user's own, or one that is installed wherever the job runs."""

import functools
import os
import site
import sys
import sysconfig

# Top-level modules that every worker has.
EVERYWHERE = frozenset({"stoker", "stoker_protocol", "stoker_worker", *sys.stdlib_module_names})
_PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/")


def is_users(module: object) -> bool:
    """By name, for an imported module. Jobs' identities follow it."""
    if module == "__main__" or not isinstance(module, str):
        return True
    if module.partition(".")[0] in EVERYWHERE:
        return False
    return below_packages(str(getattr(sys.modules.get(module), "__file__", None))) is None


def is_installed(path: str | os.PathLike[str]) -> bool:
    """For a file or a folder of this machine."""
    folder = f"{os.fspath(path)}/"
    return folder.startswith(_libraries()) or below_packages(folder) is not None


def below_packages(path: str) -> str | None:
    """The rest of a path that leads through an environment's packages, on any machine."""
    rests = [f"/{path}".rpartition(folder)[2] for folder in _PACKAGE_FOLDERS if folder in f"/{path}"]
    return min(rests, key=len, default=None)


@functools.cache
def _libraries() -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for path in [sysconfig.get_path("stdlib"), *site.getsitepackages()])
