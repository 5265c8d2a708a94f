"""The race's photographs in tar shards, in WebDataset's convention. A label says which one a record has."""

import io
import tarfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import sources
from benchmarks.corpus import cache


@dataclass(frozen=True)
class Photographs:
    per_file: int = 512
    files: int = 8

    def shrunk(self) -> "Photographs":
        return Photographs(16, 4)

    @property
    def name(self) -> str:
        return f"photographs-{self.per_file}-{self.files}"

    @property
    def folder(self) -> Path:
        return cache.folder(self.name, self._write)

    def paths(self) -> list[str]:
        return sorted(map(str, (self.folder / "shards").iterdir()))

    def jpegs(self) -> list[bytes]:
        """By label."""
        return [path.read_bytes() for path in sorted(self.folder.glob("*.jpg"))]

    def records(self) -> Iterator[dict[str, Any]]:
        """What the shards hold, for the peers that need it in a format of their own."""
        return _records(self.jpegs(), self.per_file * self.files)

    def _write(self, folder: Path) -> None:
        jpegs = sources.Jpeg().items
        for label, jpeg in enumerate(jpegs):
            cache.shard(folder, label, "jpg").write_bytes(jpeg)
        with tarfile.open(folder / "original.tar", "w") as archive:
            for number, record in enumerate(_records(jpegs, self.per_file)):
                for extension, content in record.items():
                    member = tarfile.TarInfo(f"{number:05}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        cache.multiply([folder / "original.tar"], folder / "shards", self.files)


def _records(jpegs: list[bytes], count: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        label = number % len(jpegs)
        yield {"jpg": jpegs[label], "cls": b"%d" % label}


def decoded(jpeg: bytes) -> np.ndarray:
    with Image.open(io.BytesIO(jpeg)) as image:
        return np.array(image.resize((224, 224), Image.Resampling.BILINEAR))


def decode(record: Any) -> tuple[np.ndarray, int]:
    return decoded(record["jpg"]), int(record["cls"])


def checksum_slowly(seconds: float, record: Any) -> tuple[int, int]:
    """Stands for a decoder that takes so long, and no CPU."""
    time.sleep(seconds)
    return zlib.crc32(record["jpg"]), int(record["cls"])
