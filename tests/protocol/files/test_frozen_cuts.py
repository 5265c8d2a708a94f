"""Saved states hold counts, locators and digests, so these may never change."""

import pytest
from corpora import blocks_of, described, documents, windows, write

CUTS = {
    "parquet": [
        (6, (0, 6), 5481034798542562172),
        (6, (1, 5), 7194756286491217044),
        (7, (2, 5), 1039156194742489465),
        (6, None, 4238685302185175928),
    ],
    "feather": [
        (6, (0, 6, 6), 5481034798542562172),
        (6, (1, 5, 12), 7194756286491217044),
        (7, (2, 5, 19), 1039156194742489465),
        (6, None, 4238685302185175928),
    ],
    "jsonl.gz": [
        (8, (1559, 8), 7031498295907803879),
        (8, (3076, 16), 1774841831785750008),
        (9, None, 3483488377295252471),
    ],
    "tar": [
        (10, (81920,), 7565264339196575385),
        (10, (163840,), 8323478924201120270),
        (5, None, 7587026259623421235),
    ],
}


@pytest.mark.parametrize("kind", CUTS)
def test_the_cut_is_frozen(tmp_path, kind):
    records = [each | {"maybe": [{"flag": True}, None][each["id"] % 2]} for each in documents(25)]
    files = described(write(tmp_path / f"a.{kind}", records, group=7))
    assert [cut for cut, _ in windows(files, *blocks_of(files), 12, 1500)] == CUTS[kind]
