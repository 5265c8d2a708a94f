"""What this process has imported, to compare with a trainer and to notice edits."""

import os
import sys
from collections.abc import Iterator

import xxhash

from stoker_protocol.inspection import origins

_NEVER = {"__main__", *origins.EVERYWHERE}


def libraries() -> dict[str, str]:
    """The version of each imported package that has one."""
    found = {
        name: getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
        for name in list(sys.modules)
        if "." not in name and name not in _NEVER
    }
    return {name: str(version) for name, version in found.items() if isinstance(version, str)}


def variables() -> dict[str, str]:
    """A digest of each plain variable in the user's modules, to find those that were set at run time."""
    found = {}
    for name, module, path in _users_modules():
        for variable, value in list(vars(module).items()):
            plain = type(value) in (bool, int, float, str, type(None)) and not variable.startswith("_")
            if plain and (type(value) is not str or not value.startswith(os.path.dirname(path))):
                found[f"{name}.{variable}"] = xxhash.xxh3_64_hexdigest(ascii(value).encode())
    return found


def stamps() -> dict[bytes, int]:
    """When each of the user's imported modules was last changed."""
    return {os.fsencode(path): stamp_of(path) for _, _, path in _users_modules()}


def stamp_of(path: str | bytes) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _users_modules() -> Iterator[tuple[str, object, str]]:
    """It passes over installed packages by name, since in a fork a look at a module copies its page."""
    skipped = set(_NEVER)
    for name in sorted(sys.modules, key=len):
        if name.startswith("_") or name.partition(".")[0] in skipped:
            continue
        module = sys.modules.get(name)
        if isinstance(path := getattr(module, "__dict__", {}).get("__file__"), str):
            if not origins.is_installed(path):
                yield name, module, path
            elif isinstance(folders := vars(module).get("__path__", []), list) and len(folders) < 2:
                skipped.add(name)  # but no package that `pkgutil` has spread over several folders
