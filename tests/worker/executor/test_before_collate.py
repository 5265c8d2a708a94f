"""What a collate function is given: no needless copies, and still each sample as it was returned."""

import io

import numpy as np
import pytest
from oracle import flat, warnings_in
from PIL import Image
from sources import Indexed

import stoker
from stoker_worker.executor import shared_constants


class Vocabulary:
    def __init__(self, size):
        self.ids = {f"w{number}": number for number in range(size)}

    def __getitem__(self, word):
        return self.ids[word]


class Example:
    def __init__(self, word, table):
        self.word, self.table = word, table


TABLES = {
    "dict": lambda: (Vocabulary(50_000).ids, "w{}".format),
    "list": lambda: (list(range(50_000)), int),
    "array": lambda: (np.arange(2_000_000), int),
    "object": lambda: (Vocabulary(50_000), "w{}".format),
}


@pytest.mark.everywhere
@pytest.mark.parametrize("wrap", [tuple, lambda parts: Example(*parts)], ids=["tuple", "object"])
@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.long_after_first
def test_one_large_object_is_not_copied_for_each_sample(load, caplog, kind, wrap):
    table, word = TABLES[kind]()

    def collate(samples):
        parts = [vars(each).values() if isinstance(each, Example) else each for each in samples]
        return [table[word] for word, table in parts], len({id(table) for _, table in parts})

    values, copies = zip(
        *load(Indexed(480, lambda index: wrap((word(index), table))), 8, collate=collate), strict=True
    )
    assert flat(values) == list(range(480))
    assert copies.count(1) > len(copies) / 2  # each executor copies it for its first samples
    assert not warnings_in(caplog)


class Holder:
    def __init__(self):
        self.rows = {"ids": list(range(50_000))}

    def __getitem__(self, at):
        return self.rows["ids"][at]

    def __setitem__(self, at, value):
        self.rows["ids"][at] = value


BUFFERS = {
    "list": lambda: list(range(50_000)),
    "dict": lambda: dict.fromkeys(range(50_000), 0),
    "array": lambda: np.zeros(1 << 20, int),
    "object": Holder,
}
REUSE = {
    "always": lambda index: index,
    "now and then": lambda index: index // 11,
    "and put back": lambda index: int(index % 8 == 5),
}


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("how", REUSE)
@pytest.mark.long_after_first
def test_a_large_buffer_that_is_reused_still_gives_each_sample_its_own(load, workers, kind, how):
    buffer = BUFFERS[kind]()

    def sample(index):
        buffer[0] = REUSE[how](index)
        return buffer

    loader = load(
        Indexed(32, sample), 8, workers=workers, collate=lambda samples: [each[0] for each in samples]
    )
    assert flat(loader) == list(map(REUSE[how], range(32)))


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("changed", [13, 21])
@pytest.mark.long_after_first
def test_a_collate_that_changes_a_sample_changes_only_that_one(load, kind, streamed, changed):
    def collate(samples):
        for index, table in samples:
            table[0] += index == changed
        return [table[0] for _, table in samples]

    table = BUFFERS[kind]()
    source = Indexed(23, lambda index: (index, table))
    loader = load(
        stoker.Streams(lambda *_: map(source.fn, range(23)), 1) if streamed else source, 4, collate=collate
    )
    assert flat(loader) == [index == changed for index in range(23)]


def test_an_array_that_is_slow_to_check_is_warned_of_unless_it_is_read_only(load, caplog, monkeypatch):
    monkeypatch.setattr(shared_constants, "_WORTH_A_WARNING_SECONDS", 0.05)
    table = np.ones(64 << 20, np.uint8)
    for writeable in False, True:
        table.flags.writeable = writeable
        list(load(Indexed(64, lambda _: table), 16, workers=0, collate=len))
        assert ("make it read-only" in caplog.text) == writeable


@pytest.mark.everywhere
@pytest.mark.parametrize("delay", [0, 0.01], ids=["whole", "split"])
def test_an_image_that_is_not_decoded_yet_stays_so(load, tmp_path, delay):
    Image.new("RGB", (640, 480), "red").save(path := tmp_path / "red.jpg")

    def collate(images):
        for image in images:
            image.draft("RGB", (80, 60))
        return [(np.asarray(image).shape, image.filename) for image in images]

    batches = list(load(Indexed(12, lambda _: Image.open(path), delay), 4, collate=collate))
    assert batches == 3 * [4 * [((60, 80, 3), str(path))]]


def test_but_one_whose_file_or_frame_moves_on_keeps_its_own(load):
    frames, file = [Image.new("L", (4, 4), 50 * shade) for shade in range(4)], io.BytesIO()
    frames[0].save(file, "TIFF", save_all=True, append_images=frames[1:])
    film = Image.open(file)
    source = Indexed(4, lambda index: film.seek(index) or film)
    loader = load(source, 4, collate=lambda images: [image.getpixel((0, 0)) for image in images])
    assert list(loader) == list(loader) == [[0, 50, 100, 150]]
