"""Which of the files in a folder hold its data, by their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from stoker_protocol.files.description import BadFile, Files, quoted
from stoker_protocol.files.extensions import format_of

Warn = Callable[[str], None]

# What Hugging Face's datasets writes beside the data. The first marks a folder of `save_to_disk`.
_DATASET_NOTES = ("dataset_info.json", "state.json", "dataset_dict.json", "dataset_infos.json")
_SAVED_SHARD = re.compile(r"data-\d+-of-(\d+)\.arrow")
_LIKE_DATA = re.compile(
    r"\.((jsonl?|ndjson|parquet|arrow|tar)(\.(bz2|xz|lz4|zip|7z))?|[ct]sv(\.\w+)?)$", re.IGNORECASE
)


def data_among(files: Files, names: Iterable[str], warn: Warn) -> list[str]:
    """A `format` picks the files with its extensions, or if there are none, takes those of no known
    format."""
    formats = {path: format_of(path) for path in _without_dataset_notes(sorted(set(names)))}
    if files.format:
        chosen = [path for path, format in formats.items() if format == files.format]
        chosen = chosen or [path for path, format in formats.items() if not format]
    else:
        chosen = [path for path, format in formats.items() if format]
    # Beside other shards, a plain .json is a manifest or statistics.
    chosen = [path for path in chosen if not path.lower().endswith(".json")] or chosen
    others = formats.keys() - set(chosen)
    left_out = sorted(
        path for path in others if _LIKE_DATA.search(path) and (not files.format or not formats[path])
    )
    if chosen and left_out:
        more = f" and {len(left_out) - 1:,} more" * (len(left_out) > 1)
        warn(
            f"{quoted(left_out[0])}{more} may hold data, but is left out. Name the files to read with a "
            "pattern"
        )
    return chosen


def _without_dataset_notes(paths: list[str]) -> list[str]:
    parts = [path.rpartition("/")[::2] for path in paths]
    saved = {folder for folder, name in parts if name == _DATASET_NOTES[0]}
    for outer in [folder for folder, name in parts if name == _DATASET_NOTES[2]]:
        splits = sorted(each.rpartition("/")[2] for each in saved if each.rpartition("/")[0] == outer)
        if len(splits) > 1:
            raise BadFile(f"{quoted(outer)} has the splits {splits}: name the folder of one, or list several")
    kept, totals = [], defaultdict(set)
    for path, (folder, name) in zip(paths, parts, strict=True):
        if folder in saved and (shard := _SAVED_SHARD.fullmatch(name)):
            totals[folder].add(shard[1])
        is_note = name in _DATASET_NOTES and (folder in saved or name != "state.json")
        if not is_note and not (folder in saved and name.startswith("cache-")):
            kept.append(path)
    for folder in (folder for folder, each in totals.items() if len(each) > 1):
        raise BadFile(
            f"{quoted(folder)} has the shards of several saves: delete those that its state.json lacks"
        )
    return kept
