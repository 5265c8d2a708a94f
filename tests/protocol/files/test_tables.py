import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest
from corpora import as_lists, blocks_of, described, documents, next_window, read, windows, write

from stoker_protocol.files.blocks import BlockReader
from stoker_protocol.files.description import BadFile

# An older pyarrow cannot write views to Parquet.
VIEW = pa.string_view() if pa.cpp_version_info.major >= 21 else pa.string()
COLUMNS = {
    "int": (pa.uint8(), [1, None, 255]),
    "float": (pa.float32(), [0.5, None, -1.0]),
    "bool": (pa.bool_(), [True, None, False]),
    "null": (pa.null(), [None, None, None]),
    "a.b": (pa.string(), ["é", None, ""]),
    "view": (VIEW, ["long enough to lie outside", None, ""]),
    "bytes": (pa.binary(), [b"\0", None, b""]),
    "fixed bytes": (pa.binary(2), [b"ab", None, b"cd"]),
    "category": (pa.dictionary(pa.int8(), pa.string()), ["x", None, "yy"]),
    "decimal": (pa.decimal128(5, 2), [decimal.Decimal("1.25"), None, decimal.Decimal("0.00")]),
    "time": (pa.timestamp("us"), [datetime.datetime(2020, 1, 2), None, datetime.datetime(1960, 1, 2)]),
    "list": (pa.list_(pa.int32()), [[1, 2], None, []]),
    "large": (pa.large_list(pa.float32()), [[0.5], [1.0, None], []]),
    "fixed": (pa.list_(pa.uint16(), 2), [[1, 2], [3, 4], [5, 6]]),
    "mask": (pa.list_(pa.bool_()), [[True, False, True], [], None]),
    "matrix": (pa.list_(pa.list_(pa.int8())), [[[1, 2], [3, 4]], [[1], [], None], []]),
    "chat": (pa.list_(pa.struct({"role": pa.string()})), [[{"role": "user"}, None], None, []]),
    "a": (
        pa.struct({"b": pa.list_(pa.int64()), "c": pa.string()}),
        [{"b": [1], "c": None}, None, {"b": [], "c": "c"}],
    ),
    "map": (pa.map_(pa.string(), pa.int64()), [{"k": 1, "l": None}, None, {}]),
    "json": (pa.json_(), ["{}", None, "[]"]),
}
KINDS = ["parquet", "arrow", "feather"]


@pytest.fixture(scope="module")
def table():
    return pa.table({name: pa.array(values * 7, kind) for name, (kind, values) in COLUMNS.items()})


@pytest.mark.parametrize("kind", KINDS)
def test_each_type_comes_back(tmp_path, table, kind):
    files = described(write(tmp_path / f"a.{kind}", table, group=10))
    records = [record for _, window in windows(files, *blocks_of(files), 4) for record in window]
    for name, (_, values) in COLUMNS.items():
        assert [as_lists(record[name]) for record in records] == values * 7, name
    arrays = {name: value.dtype.name for name, value in records[0].items() if isinstance(value, np.ndarray)}
    assert arrays == {
        "list": "int32",
        "large": "float32",
        "fixed": "uint16",
        "mask": "bool",
        "matrix": "int8",
    }
    assert read(files.paths, columns=["a.b"])[0] == {"a.b": "é"}


def test_the_cut_does_not_depend_on_how_the_rows_are_stored(tmp_path, table):
    found = []
    for kind, group in zip(KINDS, (5, 21, 8), strict=True):
        files = described(write(tmp_path / f"a.{kind}", table, group=group))
        (block,) = blocks_of(files)
        cuts = [cut for cut, _ in windows(files, block, 100, 250)]
        assert [cut for cut, _ in windows(files, block, 100, 250, cuts[1].following)] == cuts[2:]
        found.append([(cut.count, cut.digest) for cut in cuts])
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_on_both_sides_of_each_width_keep_their_values_and_dtype(tmp_path, dtype):
    values = [value for value in (-1, 2**16 - 1, 2**16, 2**32 - 1, 2**32) if value <= np.iinfo(dtype).max]
    files = described(write(tmp_path / "a.parquet", [{"a": np.array([0, value], dtype)} for value in values]))
    found = [window[0]["a"] for _, window in windows(files, *blocks_of(files), 1)]
    assert [(each.dtype, each.tolist()) for each in found] == [(dtype, [0, value]) for value in values]


def test_a_row_is_named_by_its_number_in_the_file(tmp_path):
    for kind in KINDS[:2]:
        files = described(write(tmp_path / f"a.{kind}", documents(50), group=7))
        for block in blocks_of(files, 1000):
            for _, window in windows(files, block, 5):
                for n, record in enumerate(window):
                    assert window.where(n) == f"row {record['id']} of '{block.file.path}'"


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_with_no_rows_has_no_records(tmp_path, table, kind):
    assert read(write(tmp_path / f"a.{kind}", table.slice(0, 0))) == []


def test_a_huge_row_group_is_streamed(tmp_path):
    offsets = np.arange(0, 6_000_001, 1000, dtype=np.int32)
    tokens = pa.ListArray.from_arrays(offsets, np.arange(6_000_000))
    files = described(
        write(tmp_path / "a.parquet", pa.table({"tokens": tokens}), group=6000, use_dictionary=False)
    )
    (block,) = blocks_of(files)
    before = pa.total_allocated_bytes()
    with BlockReader(files, block, (0, 1000)) as reader:
        cut, window = next_window(reader, files, block, 1000, 2_000_000)
        assert (cut.count, cut.following, window[0]["tokens"][0]) == (250, (0, 1250), 1_000_000)
        assert pa.total_allocated_bytes() - before < tokens.nbytes / 6


def test_wrong_offsets_in_an_arrow_file_are_an_error(tmp_path):
    path = write(tmp_path / "a.arrow", [{"text": "x" * 1234}, {"text": "y"}])
    path.write_bytes(path.read_bytes().replace((1234).to_bytes(4, "little"), (2**30).to_bytes(4, "little")))
    with pytest.raises(BadFile, match="cannot be read as Arrow"):
        read(path)
