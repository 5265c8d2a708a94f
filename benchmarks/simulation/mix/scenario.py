"""What is simulated: a mix of text that is tokenised and packed, its ranks and the pool."""

from dataclasses import dataclass

from stoker_protocol.determinism.seeds import derive
from stoker_protocol.messages.tasks import Layout
from stoker_protocol.messages.windows import File, PipelineShape, SourceShape, Summary, Window

RECORDS, ROWS = 1024, 175  # in a window, on average: documents of 700 tokens, and rows of 4,096
COLUMN_BYTES = 4 * 4096
LAYOUT = Layout(b"", 3 * COLUMN_BYTES, (COLUMN_BYTES,) * 3)  # tokens, positions and segments
FILE_BYTES = 400 << 20


@dataclass(frozen=True)
class Mix:
    """Its ranks go in step. The nth source weighs 1/n."""

    ranks: int
    batch_size: int = 8
    step_seconds: float = 1.0
    warm_up: int = 3  # steps before the measurement
    steps: int = 4
    prefetch: int = 2
    workers: int = 100
    executors: int = 4  # on each
    loses_a_worker: bool = False  # the busiest, as the first batch is being made
    sources: int = 10
    files: int = 400  # of each source
    block_windows: int = 24  # on average
    # An executor's seconds. They are made up.
    list_seconds: float = 0.5
    open_seconds: float = 0.1  # a block
    read_seconds: float = 0.02  # a window
    make_seconds: float = 1.2
    row_seconds: float = 30e-6

    def shape(self) -> PipelineShape:
        sources = [
            SourceShape(f"source {number:04}", False, None, True, True, False, RECORDS, 16 << 20, 8, "packed")
            for number in range(self.sources)
        ]
        weights = [10**12 // number for number in range(1, self.sources + 1)]
        return PipelineShape(tuple(sources), ((0, tuple(weights)),), batches=False)

    def listing(self) -> list[list[File]]:
        return [
            [
                File(f"s3://corpus/{source}/{number:05}.parquet", "parquet", FILE_BYTES, "1", splittable=True)
                for number in range(self.files)
            ]
            for source in range(self.sources)
        ]

    def made(self, window: Window) -> Summary:
        """A block's windows and a window's rows differ from their means by up to a third."""
        number = window.at[0] if window.at else 0
        block = derive("windows", window.source, window.block.start, *window.block.file.path.encode())
        chance = derive("rows", block, number)
        following = (number + 1,) if number + 1 < _near(self.block_windows, block) else None
        rows = _near(ROWS, chance)
        return Summary(RECORDS, following, chance, rows, rows * COLUMN_BYTES, {"records": RECORDS})


def _near(mean: int, chance: int) -> int:
    return mean - mean // 3 + chance % (2 * (mean // 3) + 1)
