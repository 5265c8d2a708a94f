"""What a collate function is given: no needless copies, and still each sample as it was returned."""

import io

import numpy as np
import pytest
from oracle import flat, warnings_in
from PIL import Image
from sources import Indexed

from stoker_worker import constants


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


@pytest.mark.parametrize(
    "make", [lambda: list(range(50_000)), lambda: np.zeros(1 << 20, int)], ids=["list", "array"]
)
@pytest.mark.parametrize("every", [1, 11])
def test_a_large_buffer_that_is_reused_still_gives_each_sample_its_own(
    load, workers, monkeypatch, make, every
):
    monkeypatch.setattr(constants, "_SLOW_SECONDS", 9)  # however busy the machine is
    buffer = make()

    def sample(index):
        buffer[-1] = index // every
        return buffer

    loader = load(
        Indexed(40, sample), 8, workers=workers, collate=lambda samples: [each[-1] for each in samples]
    )
    assert flat(loader) == [index // every for index in range(40)]


def test_a_collate_that_changes_its_samples_changes_only_those(load, workers):
    def collate(samples):
        for sample in samples:
            sample += 1
        return [sample[0] for sample in samples]

    ones = np.ones(1 << 20)
    assert flat(load(Indexed(24, lambda _: ones), 4, workers=workers, collate=collate)) == 24 * [2]


def test_a_change_that_was_found_late_is_warned_of(load, caplog, monkeypatch):
    monkeypatch.setattr(constants, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(constants, "_CHECKING_SHARE", 0.1)
    table = list(range(50_000))

    def sample(index):
        table[0] = index >= 400
        return table

    for batch in load(Indexed(10**6, sample), 4, workers=0, collate=lambda samples: samples[-1][0]):
        if batch:
            break
    assert "one large list, which has changed" in caplog.text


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
