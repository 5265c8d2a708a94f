import subprocess
import tarfile

import pytest
from corpora import blocks_of, described, read, tar_of, windows

from stoker_protocol.files.description import BadFile

LONG = "d" * 90 + "/" + "é" * 40


def written(tmp_path, members):
    path = tmp_path / "a.tar"
    path.write_bytes(tar_of(members))
    return path


@pytest.mark.parametrize("format", ["ustar", "posix", "gnu"])
def test_gnu_tar_s_archives_follow_the_convention(tmp_path, format):
    names = [f"{LONG}.JPG", f"{LONG}.seg.png", "v1.0/._b.jpg", "v1.0/.DS_Store", "v1.0/README", "v1.0/b.jpg"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(name[-3:].encode())
    command = ["tar", "cf", "a.tar", f"--format={format}", "--no-recursion", "v1.0", *names]
    subprocess.run(command, cwd=tmp_path, check=True)
    files = described(tmp_path / "a.tar")
    (block,) = blocks_of(files)
    (cut, first), (_, second) = windows(files, block, 1)
    assert list(first) == [{"__key__": LONG, "jpg": b"JPG", "seg.png": b"png"}]
    assert (
        list(second)
        == list(next(windows(files, block, at=cut.following))[1])
        == [{"__key__": "v1.0/b", "jpg": b"jpg"}]
    )
    assert second.where(0) == f"record 'v1.0/b' of '{tmp_path}/a.tar'"


def test_names_are_only_keys(tmp_path):
    path = written(tmp_path, [("../../x.txt", b""), ("/etc/\udcff.txt", b"1")])
    assert read(path) == [{"__key__": "../../x", "txt": b""}, {"__key__": "/etc/\udcff", "txt": b"1"}]


@pytest.mark.parametrize(
    ("kind", "words"), [(tarfile.SYMTYPE, "symbolic link"), (tarfile.LNKTYPE, "hard link")]
)
def test_a_link_is_refused(tmp_path, kind, words):
    link = tarfile.TarInfo("b.jpg")
    link.type, link.linkname = kind, "a.jpg"
    with pytest.raises(BadFile, match=rf"'b\.jpg' in .* is a {words}"):
        read(written(tmp_path, [("a.jpg", b"1"), (link, b"")]))


@pytest.mark.parametrize("format", ["posix", "gnu"])
def test_a_sparse_file_is_refused(tmp_path, format):
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(1 << 20)
    subprocess.run(["tar", "cSf", "a.tar", f"--format={format}", "a.bin"], cwd=tmp_path, check=True)
    with pytest.raises(BadFile, match=r"'a\.bin' in .* is a sparse file"):
        read(tmp_path / "a.tar")


def test_a_repeated_extension_is_refused(tmp_path):
    with pytest.raises(BadFile, match=r"record 'a' of .* two files that end in 'jpg'"):
        read(written(tmp_path, [("a.jpg", b"1"), ("a.JPG", b"2")]))


def test_a_damaged_header_and_a_cut_between_members_are_noticed(tmp_path):
    path = written(tmp_path, [("a.jpg", b"1"), ("b.jpg", b"2")])
    content = path.read_bytes()
    path.write_bytes(content.replace(b"b.jpg", b"c.jpg"))
    with pytest.raises(BadFile, match="no valid tar header at byte 3072"):
        read(path)
    path.write_bytes(content[:2048])
    with pytest.raises(BadFile, match="is cut off"):
        read(path)
