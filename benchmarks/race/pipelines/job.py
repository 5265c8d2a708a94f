"""What a contestant is asked to load, and what it gives back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.corpus.documents import TEXT, TOKENS, Tokenise, TokensOf
from benchmarks.race.workloads import Workload

ROW = 2048  # tokens
BUFFER = 1024  # the records in a peer's shuffle
SEED = 0
PROCESSES = "processes"


@dataclass(frozen=True)
class Job:
    """Shuffled batches without end, for rank 0 of `world`, from `state` if there is one."""

    workload: Workload
    variant: str
    world: int = 1
    state: Any = None
    looks_up: bool = False  # see Tokenise

    @property
    def data(self) -> Any:
        return self.workload.data

    @property
    def column(self) -> str | None:
        """Of the Parquet files. None for the photographs."""
        return self.workload.column

    @property
    def paths(self) -> list[str]:
        return self.data.paths(self.column) if self.column else self.data.paths()

    @property
    def tokens_of(self) -> TokensOf:
        return TokensOf(Tokenise.of(self.data, self.looks_up) if self.column == TEXT else None)


class Loading(NamedTuple):
    """A batch is images and labels, or else tokens, positions and, if the contestant has them, segments."""

    batches: Iterator[Sequence[Any]]
    save: Callable[[], Any] | None = None


@dataclass(frozen=True)
class Named:
    """For the peers whose steps pass dicts."""

    tokens_of: TokensOf

    def __call__(self, record: Any) -> dict[str, Any]:
        return {TOKENS: self.tokens_of(record)}
