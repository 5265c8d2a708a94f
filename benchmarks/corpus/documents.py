"""Real text in Parquet, and the same as GPT-2's tokens.

The text is the source of Python's standard library, cut into documents of lognormal length, about 700 tokens
on average. Each ends with the token END. The files repeat the same documents, under many names.
"""

import functools
import importlib
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpus import cache

MODEL, END = "openai-community/gpt2", 50256
TEXT, TOKENS = "text", "tokens"  # each is a folder, and the one column of its files
MEDIAN_CHARACTERS, SIGMA = 1140, 0.7
ROW_GROUP = 1024
ORIGINALS = 2


@dataclass(frozen=True)
class Documents:
    distinct: int = 8192
    files: int = 32

    def shrunk(self) -> "Documents":
        return Documents(64, 8)

    @property
    def per_file(self) -> int:
        return self.distinct // ORIGINALS

    @property
    def name(self) -> str:
        return f"documents-{self.distinct}-{self.files}-{MEDIAN_CHARACTERS}-{sys.implementation.cache_tag}"

    @property
    def folder(self) -> Path:
        return cache.folder(self.name, self._write)

    def paths(self, column: str) -> list[str]:
        return sorted(map(str, (self.folder / column).iterdir()))

    def joined(self) -> np.ndarray:
        """The tokens of the distinct documents, end to end."""
        return np.load(self.folder / "joined.npy", mmap_mode="r")

    def values(self, column: str) -> list[Any]:
        """Of the distinct documents."""
        import pyarrow.parquet as pq

        if column == TOKENS:
            joined = np.array(self.joined(), np.int32)
            return np.split(joined, np.flatnonzero(joined[:-1] == END) + 1)
        tables = (pq.ParquetFile(path).read(use_threads=False) for path in self.paths(TEXT)[:ORIGINALS])
        return [text for table in tables for text in table[TEXT].to_pylist()]

    def _write(self, folder: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_pretrained(MODEL)
        tokenizer.save(str(folder / "tokenizer.json"))
        texts = _texts(self.distinct)
        tokens = [_ended(each.ids) for each in tokenizer.encode_batch_fast(texts)]
        np.save(folder / "joined.npy", np.concatenate(tokens).astype(np.uint16))
        for column, values in (TEXT, texts), (TOKENS, tokens):
            originals = [folder / f"{column}-{number}.parquet" for number in range(ORIGINALS)]
            for number, path in enumerate(originals):
                part = values[number * self.per_file : (number + 1) * self.per_file]
                pq.write_table(pa.table({column: part}), path, row_group_size=ROW_GROUP)
            cache.multiply(originals, folder / column, self.files)


@dataclass(frozen=True)
class Tokenise:
    """The work on one document, the same for every contestant. It releases the GIL.

    With `looks_up`, it gives the same tokens from the ready ones. That gets deep into a run quickly.
    """

    path: str
    looks_up: Documents | None = None

    @classmethod
    def of(cls, documents: Documents, looks_up: bool = False) -> "Tokenise":
        return cls(str(documents.folder / "tokenizer.json"), documents if looks_up else None)

    def __call__(self, text: str) -> np.ndarray:
        if self.looks_up:
            return _ready_tokens(self.looks_up)[text]
        # A list of one is as fast as a long one, and faster than `encode`, which also finds offsets.
        return _ended(_tokenizer(self.path).encode_batch_fast([text])[0].ids)


@dataclass(frozen=True)
class TokensOf:
    """From a record of either kind of file to its tokens."""

    tokenise: Tokenise | None = None

    def __call__(self, record: Any) -> np.ndarray:
        return self.tokenise(record[TEXT]) if self.tokenise else record[TOKENS]


def warm_up(tokens_of: TokensOf) -> None:
    """What an executor would otherwise load for its first window from a store."""
    for module in "aiohttp", "fsspec", "pyarrow.parquet":
        importlib.import_module(module)
    tokens_of({TEXT: "", TOKENS: None})


@functools.cache
def _tokenizer(path: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(path)


@functools.cache
def _ready_tokens(documents: Documents) -> dict[str, np.ndarray]:
    return dict(zip(documents.values(TEXT), documents.values(TOKENS), strict=True))


def _ended(ids: list[int]) -> np.ndarray:
    ids.append(END)
    return np.fromiter(ids, np.int32, len(ids))


def _texts(count: int) -> list[str]:
    rng, sources = np.random.default_rng(0), itertools.cycle(_sources())
    texts, rest = [], ""
    for length in rng.lognormal(np.log(MEDIAN_CHARACTERS), SIGMA, count).astype(int):
        while len(rest) < length:
            rest += next(sources)
        texts.append(rest[:length])
        rest = rest[length:]
    return [texts[number] for number in rng.permutation(count)]


def _sources() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    for entry in sorted(library.iterdir()):
        if entry.name != "site-packages":
            for path in [entry] if entry.suffix == ".py" else sorted(entry.rglob("*.py")):
                yield path.read_text("utf-8", "replace")
