"""Three small corpora of real text for train_gpt.py, each in another format, with a paragraph a record.

They are the Python language reference and the source of asyncio, which ship with Python (Python Software
Foundation, PSF License), and the licence texts that ship with NumPy and PyArrow.
"""

import gzip
import json
import sysconfig
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
from pyarrow import feather, parquet

WEIGHTS = {"reference": 0.5, "code": 0.3, "licences": 0.2}
SHARDS = 4


def write(folder: Path) -> None:
    """Into a sub-folder for each corpus."""
    modules = sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py"))
    shipped = [file for package in ("numpy", "pyarrow") for file in metadata.files(package) or ()]
    texts = {
        "reference": list(topics.values()),
        "code": [path.read_text("utf-8") for path in modules],
        "licences": [file.read_text("utf-8") for file in shipped if file.name == "LICENSE.txt"],
    }
    writers = {"reference": write_parquet, "code": write_json_lines, "licences": write_arrow}
    for name, writer in writers.items():
        records = [{"text": paragraph} for text in texts[name] for paragraph in text.split("\n\n")]
        (folder / name).mkdir(parents=True)
        for number in range(SHARDS):
            writer(records[number::SHARDS], folder / name / f"{number:04}")


def write_parquet(records: list[dict[str, str]], stem: Path) -> None:
    parquet.write_table(pa.Table.from_pylist(records), f"{stem}.parquet")


def write_json_lines(records: list[dict[str, str]], stem: Path) -> None:
    with gzip.open(f"{stem}.jsonl.gz", "wt") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def write_arrow(records: list[dict[str, str]], stem: Path) -> None:
    feather.write_feather(pa.Table.from_pylist(records), f"{stem}.arrow")
