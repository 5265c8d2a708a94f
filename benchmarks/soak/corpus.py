"""The soak's pipeline: three sources of real files, mixed, filtered, tokenised and packed."""

import gzip
import io
import json
import random
import tarfile
import time
from pathlib import Path

import numpy as np

import stoker
from benchmarks.soak import sources
from benchmarks.soak.sources import Sample

FORMATS = {"books": "parquet", "talks": "tar", "web": "jsonl.gz"}
WEIGHTS = {"books": 2, "talks": 1, "web": 4}
FILES = 5  # of each source
ROW_TOKENS = 96
WINDOWS = {"records": 12, "per_round": 2}


def texts(name: str, file: int) -> list[str]:
    chance = random.Random(f"{name} {file}")
    return [chance.randbytes(chance.randint(2, 70)).hex() for _ in range(chance.randint(20, 90))]


def write(folder: Path) -> None:
    for name, extension in FORMATS.items():
        (folder / name).mkdir(parents=True)
        for file in range(FILES):
            _WRITERS[extension](folder / name / f"{file}.{extension}", texts(name, file))


def pipeline(folder: Path) -> stoker.Pipeline:
    mix = stoker.mix({name: stoker.read(folder / name) for name in FORMATS}, WEIGHTS)
    return mix.map(_text_of).filter(is_wanted).map(_tokenise).pack(ROW_TOKENS).map(_label).windows(**WINDOWS)


def is_wanted(text: str) -> bool:
    return text[0] not in "012"


def _text_of(record: Sample) -> str:
    return record["text"] if isinstance(record["text"], str) else record["text"].decode()


def _tokenise(text: str) -> list[int]:
    time.sleep(sources.SAMPLE_SECONDS)
    return list(text.encode())


def _label(row: Sample) -> Sample:
    time.sleep(sources.SAMPLE_SECONDS)
    return row | {"labels": np.roll(row["tokens"], -1)}


def _write_parquet(path: Path, texts: list[str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"text": texts}), path, row_group_size=25)


def _write_tar(path: Path, texts: list[str]) -> None:
    with tarfile.open(path, "w") as archive:
        for number, text in enumerate(texts):
            member = tarfile.TarInfo(f"{number}.text")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


def _write_json_lines(path: Path, texts: list[str]) -> None:
    path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode()))


_WRITERS = {"parquet": _write_parquet, "tar": _write_tar, "jsonl.gz": _write_json_lines}
