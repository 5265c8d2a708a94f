"""Packs the trainer's installed distributions for a worker that lacks them, or says why that cannot be."""

import hashlib
import os
import platform
import re
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from stoker_protocol.messages import wire
from stoker_protocol.shipping import distributions
from stoker_protocol.shipping.distributions import Distribution

MAX_BYTES = 1 << 30
MAX_FILES = 50_000
_NEEDED_GLIBC = re.compile(rb"\0GLIBC_2\.(\d+)")


class Parcel(bytearray):
    """The bytes of the files that `answer` lists, one after another."""

    answer: wire.Packages


class _Refused(Exception):
    pass


def this_platform() -> wire.Platform:
    try:
        libc = os.confstr("CS_GNU_LIBC_VERSION")
    except (OSError, ValueError):
        libc = None
    return wire.Platform(platform.machine(), sysconfig.get_config_var("SOABI") or "", libc or "musl")


def digest_of(files: Iterable[tuple[str, str, bool]]) -> str:
    """Of a package, from each file's name, its SHA-256, and whether it is executable."""
    return hashlib.sha256(ascii(list(files)).encode()).hexdigest()


def pack(folders: Sequence[str], need: wire.Need, most: int) -> Parcel:
    """It blocks, and does not raise."""
    parcel = Parcel()
    try:
        installed = distributions.installed_in(folders)
        chosen = _with_requirements(folders, installed, need)
        paths = {each: _paths_of(each) for each in chosen}
        _check_size(paths, most, need.limit)
        parcel.answer = wire.Packages(
            need.modules,
            [_add(parcel, each, paths[each], need) for each in chosen],
            differing=_differing(chosen, installed, need),
        )
    except Exception as error:
        parcel.clear()
        reason = str(error) if isinstance(error, _Refused) else f"the trainer cannot read it ({error!r})"
        parcel.answer = wire.Packages(need.modules, [], reason.encode(errors="backslashreplace").decode())
    return parcel


def _with_requirements(
    folders: Sequence[str], installed: dict[str, Distribution], need: wire.Need
) -> list[Distribution]:
    chosen: list[Distribution] = []
    for module in need.modules:
        owners = distributions.owners(module, installed)
        if not owners and module in distributions.modules_in(folders):
            raise _Refused("no installer has recorded its files on the trainer: install it there with pip")
        chosen += [each for each in owners if each not in chosen]
    seen = {"stoker", *need.present, *(each.name for each in chosen)}
    for each in chosen:  # which grows meanwhile
        for name in each.requires():
            # An editable one is the user's own code, which goes with the job.
            if name not in seen and name in installed and not installed[name].editable:
                chosen.append(installed[name])
            seen.add(name)
    return chosen


def _differing(
    chosen: list[Distribution], installed: dict[str, Distribution], need: wire.Need
) -> tuple[str, ...]:
    required = {name for each in chosen for name in each.requires()} - {each.name for each in chosen}
    return tuple(
        f"{name} {need.versions[name]}, not {installed[name].version}"
        for name in sorted(required & installed.keys() & need.versions.keys())
        if need.versions[name] != installed[name].version
    )


def _paths_of(distribution: Distribution) -> dict[str, Path]:
    """Images are often slimmed by deleting tests and the like, so a recorded file may be gone."""
    paths = {name: distribution.info.parent / name for name in distribution.files()}
    if not paths:
        raise _Refused(f"it needs {distribution}, whose files no installer has recorded on the trainer")
    return {name: path for name, path in paths.items() if path.is_file()}


def _check_size(paths: dict[Distribution, dict[str, Path]], most: int, limit: str) -> None:
    sizes = {each: sum(path.stat().st_size for path in files.values()) for each, files in paths.items()}
    if (size := sum(sizes.values())) > most:
        largest = max(sizes, key=sizes.__getitem__)
        raise _Refused(
            f"with what it requires it takes {size / 2**20:,.1f} MiB, most of it for {largest}, and {limit} "
            f"is {most / 2**20:,.1f} MiB"
        )
    if (count := sum(map(len, paths.values()))) > MAX_FILES:
        raise _Refused(f"with what it requires it has {count:,} files, and the limit is {MAX_FILES:,}")


def _add(parcel: Parcel, distribution: Distribution, paths: dict[str, Path], need: wire.Need) -> wire.Package:
    start, listed, hashed = len(parcel), [], []
    portable = "-none-any" in distribution.text("WHEEL")
    for name, path in paths.items():
        content, executable = path.read_bytes(), bool(path.stat().st_mode & 0o100)
        if content.startswith(b"\x7fELF") and not portable:
            _check_platform(distribution, content, need.platform)
        parcel += content
        listed.append((name, len(content), executable))
        hashed.append((name, hashlib.sha256(content).hexdigest(), executable))
    if (digest := digest_of(hashed)) in need.kept:
        del parcel[start:]
        listed = []
    return wire.Package(distribution.name, distribution.version, digest, distribution.stamp(), listed)


def _check_platform(distribution: Distribution, compiled: bytes, theirs: wire.Platform) -> None:
    ours = this_platform()
    if distribution.text("INSTALLER").strip() == "conda":
        raise _Refused(f"{distribution} is compiled by conda, whose libraries lie outside the package")
    for here, there in (
        (ours.machine, theirs.machine),
        (ours.libc.partition(" ")[0], theirs.libc.partition(" ")[0]),
        (ours.abi, theirs.abi),
    ):
        if here != there:
            raise _Refused(f"{distribution} is compiled for {here}, and the worker has {there}")
    if _minor(theirs.libc) < _minor(ours.libc):
        needed = max(map(int, _NEEDED_GLIBC.findall(compiled)), default=0)
        if needed > _minor(theirs.libc):
            raise _Refused(f"{distribution} needs glibc 2.{needed}, and the worker has {theirs.libc}")


def _minor(libc: str) -> int:
    found = re.match(r"glibc 2\.(\d+)", libc)
    return int(found[1]) if found else 0
