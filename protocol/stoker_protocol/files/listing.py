"""Turns paths, folders and patterns into files, in an order that never varies, and opens none of them."""

import itertools
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from stoker_protocol.files import local, stores
from stoker_protocol.files.description import FORMATS, BadFile, Files, is_http, quoted, scheme_of, shown
from stoker_protocol.files.extensions import format_of, is_splittable
from stoker_protocol.files.folders import Warn, data_among
from stoker_protocol.files.local import Found
from stoker_protocol.messages.windows import File

_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_MAX_NAMES = 1_000_000


def list_files(files: Files, warn: Warn = warnings.warn) -> list[File]:
    spelt = {entry: _spelt_out(files, entry) for entry in files.paths}
    found = _look_up(files, itertools.chain(*spelt.values()))
    listed = [
        file
        for entry in files.paths
        for file in sorted(
            (file for name in spelt[entry] for file in _files_at(files, name, found.get(name), warn)),
            key=lambda file: file.path,
        )
    ]
    [(path, times)] = Counter([file.path for file in listed]).most_common(1)
    if times > 1:
        warn(f"the paths name {quoted(path)} {times} times, so its records come that often in each pass")
    return listed


def _spelt_out(files: Files, entry: str) -> list[str]:
    parts = _BRACES.split(entry)
    if len(parts) == 1 or (not is_http(entry) and _look_up(files, [entry])):
        return [entry]
    choices = [_choices(entry, part) if index % 2 else [part] for index, part in enumerate(parts)]
    _check_count(entry, math.prod(map(len, choices)))
    return list(dict.fromkeys(map("".join, itertools.product(*choices))))


def _choices(entry: str, braced: str) -> list[str]:
    if "," in braced:
        return braced.split(",")
    ends = braced.split("..")
    width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
    low, high = sorted(map(int, ends))
    _check_count(entry, high + 1 - low)
    return [str(number).zfill(width) for number in range(low, high + 1)]


def _check_count(entry: str, names: int) -> None:
    if names > _MAX_NAMES:
        raise BadFile(f"{quoted(entry)} stands for more than {_MAX_NAMES:,} names")


def _look_up(files: Files, names: Iterable[str]) -> dict[str, Found]:
    paths = list(dict.fromkeys(names))
    urls = [path for path in paths if scheme_of(path) and not (is_http(path) and "*" in shown(path))]
    found = [local.look_up(path) for path in paths if not scheme_of(path)] + stores.look_up(files, urls)
    return {each.path: each for each in found if each}


def _files_at(files: Files, name: str, found: Found | None, warn: Warn) -> list[File]:
    if found and not found.is_folder:
        return [_file(files, found)]
    if found:
        inside = _in_folder(files, name, warn)
        if not inside:
            kind = f"the format {files.format!r}" if files.format else "a known format"
            raise BadFile(f"the folder {quoted(name)} has no file of {kind}")
        return [_file(files, each) for each in inside]
    if is_http(name) and "*" in shown(name):
        raise BadFile(f"{quoted(name)} cannot be listed over HTTP: name the files, as in {{000..123}}.tar")
    if is_http(name) or not re.search(r"[*?[]", name):
        raise BadFile(f"{quoted(name)} does not exist")
    if matched := _matching(files, name, warn):
        return [_file(files, each) for each in matched]
    raise BadFile(f"no file matches {quoted(name)}")


def _in_folder(files: Files, folder: str, warn: Warn) -> list[Found]:
    if not scheme_of(folder):
        return list(_look_up(files, data_among(files, local.below(folder), warn)).values())
    found = {
        each.path: each
        for each in stores.below(files, folder)
        if not any(map(local.is_hidden, each.path[len(folder) :].split("/")))
    }
    return [found[path] for path in data_among(files, found, warn)]


def _matching(files: Files, pattern: str, warn: Warn) -> list[Found]:
    """A pattern that ends in `*` is as choosy as a folder. One that matches only folders gives their
    files."""
    if scheme_of(pattern):
        found = {each.path: each for each in stores.matches(files, pattern)}
    else:
        found = _look_up(files, local.matches(pattern))
    open_ended = pattern.endswith("*")
    asked_for = [part for part in pattern.split("/") if local.is_hidden(part)]

    def is_wanted(path: str) -> bool:
        hidden = (
            part for part in path.split("/") if (local.is_hidden(part) if open_ended else part[:1] == ".")
        )
        return all(any(part == each or fnmatchcase(part, each) for each in asked_for) for part in hidden)

    wanted = [each for each in found.values() if is_wanted(each.path)]
    paths = [each.path for each in wanted if not each.is_folder]
    if chosen := data_among(files, paths, warn) if open_ended else paths:
        return [found[path] for path in chosen]
    inside = (file for each in wanted if each.is_folder for file in _in_folder(files, each.path, warn))
    return list(dict.fromkeys(inside))


def _file(files: Files, found: Found) -> File:
    format = files.format or format_of(found.path)
    if format is None:
        raise BadFile(
            f"the name of {quoted(found.path)} does not tell its format: "
            f"pass format= with one of {', '.join(map(repr, FORMATS))}"
        )
    return File(found.path, format, found.size, found.version, is_splittable(found.path, format))
