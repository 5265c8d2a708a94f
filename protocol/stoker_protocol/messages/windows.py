"""What a pipeline's tasks name: files, blocks and windows. They cross the network, so they are frozen."""

from stoker_protocol.messages.record import Record

# Where a window starts within its block, in numbers that only the format's reader knows. () is the start.
Locator = tuple[int, ...]


class File(Record):
    path: str  # absolute, or a URL
    format: str  # "parquet", "arrow", "jsonl" or "tar"
    size: int
    version: str  # changes with the content: a time or an ETag, or empty if the store tells neither
    splittable: bool  # any range of its bytes makes a block


class Block(Record):
    """The records of a file that begin from byte `start` on and before byte `stop`."""

    file: File
    start: int
    stop: int
