import numpy as np
import pytest
from corpora import blocks_of, described, read, windows

from stoker_protocol.files.description import BadFile


@pytest.mark.parametrize(
    "content",
    [
        b'{"a": 1}\n{"a": "\xc3\xa9\xe2\x80\xa8"}\n{"a": null}',
        b'\xef\xbb\xbf{"a": 1}\r\n{"a": "\xc3\xa9\xe2\x80\xa8"}\r\n{"a": null}\r\n',
        b'\xef\xbb\xbf\n\n {"a": 1}\n \t\r\n{"a": "\\u00e9\\u2028"}\n{"a": null}\n\n\n',
    ],
)
def test_files_as_people_save_them_give_the_same_records_in_blocks_of_any_size(tmp_path, content):
    (tmp_path / "a.jsonl").write_bytes(content)
    for size in range(1, len(content) + 1, 2):
        assert read(tmp_path, size) == [{"a": 1}, {"a": "é\u2028"}, {"a": None}]


def test_a_bad_line_fails_alone_and_is_found(tmp_path):
    bad = {
        b"{": "not JSON .* one whole object",
        b"[1]": "not a JSON object",
        b"{}": "no column 'a'",
        b'"\xff"': "not UTF-8",
    }
    bad[b"[" * 100_000] = "cannot be parsed"
    path = tmp_path / "a.jsonl"
    path.write_bytes(b"\n\n".join([b'{"a": 0}', *bad, b'{"a": 1}']))
    files = described(path, columns=["a"])
    for size in (15, 2**30):
        blocks = list(blocks_of(files, size))
        found = [
            (window, n)
            for block in blocks[:3] + blocks[3:][-2:]
            for _, window in windows(files, block)
            for n in range(len(window))
        ]
        assert [window.where(n) for window, n in found] == [f"line {n} of '{path}'" for n in range(1, 14, 2)]
        assert [window[n] for window, n in (found[0], found[-1])] == [{"a": 0}, {"a": 1}]
        for (window, n), words in zip(found[1:-1], bad.values(), strict=True):
            with pytest.raises(BadFile, match=words):
                window[n]


def test_lists_of_numbers_are_arrays(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"a": [1, 2], "b": {"c": [[0.5], [1]]}, "d": ["x", 1], "e": [1, null]}'
    )
    (record,) = read(tmp_path)
    assert (record["a"].dtype, record["b"]["c"].shape) == (np.int64, (2, 1))
    assert (record["d"], record["e"]) == (["x", 1], [1, None])


def test_a_line_of_several_megabytes_is_read(tmp_path):
    text = "x" * 2_500_000
    (tmp_path / "a.jsonl").write_text(f'{{"a": "{text}"}}\n{{"a": ""}}')
    assert read(tmp_path, 1_000_000) == [{"a": text}, {"a": ""}]
