"""Each format's classes. Those that need pyarrow are imported when first asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from stoker_protocol.files.description import Files
from stoker_protocol.files.json_lines import LineCutter, LineRecords
from stoker_protocol.files.packages import imported
from stoker_protocol.files.streams import RawFile
from stoker_protocol.files.tar import TarCutter, TarRecords
from stoker_protocol.files.window_form import Cutter, Records
from stoker_protocol.messages.windows import Block, Locator


class Format(NamedTuple):
    title: str
    cutter: Callable[[RawFile, Files, Block, Locator], Cutter]
    records: Callable[[memoryview, Any, Files, Block], Records]


def format_named(name: str, path: str) -> Format:
    if name == "jsonl":
        return Format("JSON Lines", LineCutter, LineRecords)
    if name == "tar":
        return Format("tar", TarCutter, TarRecords)
    imported("pyarrow", path)
    imported("pyarrow.compute", path)  # which a cast would import later
    from stoker_protocol.files.tables import TableRecords

    if name == "arrow":
        from stoker_protocol.files.arrow import ArrowCutter

        return Format("Arrow", ArrowCutter, TableRecords)
    from stoker_protocol.files.parquet import ParquetCutter

    return Format("Parquet", ParquetCutter, TableRecords)
