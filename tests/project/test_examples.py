"""Every example, run as a user runs it."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name: str, *arguments: object, status: int = 0, **env: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=55, env=os.environ | env)
    assert result.returncode == status, result.stderr
    return result


def save(image: Image.Image, path: Path, **options: object) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def first_crops(tmp_path: Path, *arguments: object) -> np.ndarray:
    run("image_folder", *arguments, "--preview", tmp_path / "preview.png")
    with Image.open(tmp_path / "preview.png") as preview:
        return np.stack(np.hsplit(np.asarray(preview), preview.width // 224))


def test_image_folder_streams_the_photographs_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('the demo must not need torch')")
    result = run("image_folder", "--repeat", 20, PYTHONPATH=str(tmp_path))
    assert "files: 6, classes: 6" in result.stdout
    assert "images: 120, skipped: 0" in result.stdout
    assert re.search(r"time to first batch: \d+\.\d\d s\nthroughput: [1-9]\d* images/s", result.stdout)
    assert "2/2" in result.stderr  # batches


def test_image_folder_crops_differ_from_each_other_but_not_by_worker_count(tmp_path):
    one, two = (first_crops(tmp_path, "--repeat", 2, "--workers", workers) for workers in (1, 2))
    assert len({crop.tobytes() for crop in one}) == 12
    np.testing.assert_array_equal(one, two)


def test_image_folder_reads_a_messy_folder(tmp_path):
    root = tmp_path / "my photos"
    good = {
        "cats/grey.JPG": Image.new("L", (300, 200)),
        "cats/2019/trip/cmyk.Jpeg": Image.new("CMYK", (200, 300)),
        "cats/folder.jpg/rgba.png": Image.new("RGBA", (64, 64)),
        "dogs/one pixel.png": Image.new("RGB", (1, 1)),
        "dogs/-naïve 犬 100%s\n.gif": Image.new("P", (500, 2)),
        os.fsdecode(b"dogs/latin-\xe9.jpg"): Image.new("RGB", (32, 32)),
        "loose.webp": Image.new("RGB", (32, 32)),
        "../elsewhere/linked.bmp": Image.new("1", (32, 32)),
    }
    for name, image in good.items():
        save(image, root / name)
    (root / "birds").symlink_to(tmp_path / "elsewhere")
    (root / "dogs/loop").symlink_to(root)
    for name in ("notes.txt", "cats/._grey.JPG"):
        (root / name).write_text("not an image")
    truncated = save(Image.effect_noise((256, 256), 50), root / "cats/truncated.jpg")
    truncated.write_bytes(truncated.read_bytes()[:2000])
    (root / "dogs/empty.png").touch()
    (root / "dogs/dangling.jpg").symlink_to(tmp_path / "gone")

    result = run("image_folder", root, "--batch-size", 4)
    assert "files: 11, classes: 4" in result.stdout
    assert "images: 8, skipped: 3" in result.stdout
    for name in ("truncated.jpg", "empty.png", "dangling.jpg"):
        assert name in result.stderr


def test_image_folder_goes_on_past_whole_batches_of_corrupt_files(tmp_path):
    save(Image.new("RGB", (32, 32)), tmp_path / "good.jpg")
    for number in range(120):
        (tmp_path / f"{number}.jpg").touch()
    assert "images: 1, skipped: 120" in run("image_folder", tmp_path, "--batch-size", 4).stdout


def test_image_folder_turns_images_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown a quarter turn clockwise
    sideways = Image.linear_gradient("L").transpose(Image.Transpose.ROTATE_90)
    (crop,) = first_crops(tmp_path, save(sideways, tmp_path / "in/phone.jpg", exif=exif).parent)
    assert crop[-1].mean() - crop[0].mean() > 100


def test_image_folder_scales_16_bit_grey(tmp_path):
    grey = Image.fromarray(np.full((32, 32), 100 * 256, np.uint16))
    assert (first_crops(tmp_path, save(grey, tmp_path / "in/scan.png").parent) == 100).all()


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("missing", "is not a folder"), ("notes.txt", "is not a folder"), ("", "no images")],
)
def test_image_folder_refuses_a_bad_folder_in_one_line(tmp_path, name, complaint):
    (tmp_path / "notes.txt").touch()
    (line,) = run("image_folder", tmp_path / name, status=1).stderr.splitlines()
    assert complaint in line
    assert str(tmp_path / name) in line


def test_image_folder_fails_if_nothing_can_be_read(tmp_path):
    (tmp_path / "corrupt.jpg").write_text("not an image")
    assert "error: none of the images" in run("image_folder", tmp_path, status=1).stderr.splitlines()[-1]


def test_nrrd_volumes_are_padded_and_can_be_cut_back():
    assert run("nrrd_volumes", "--volumes", 5).stdout.splitlines() == [
        "batch of shape (4, 127, 95, 25)",
        "  scan000.nrrd: 33x41x25, standard deviation 1.00",
        "  scan001.nrrd: 127x95x23, standard deviation 1.00",
        "  scan002.nrrd: 126x94x22, standard deviation 1.00",
        "  scan003.nrrd: 30x38x22, standard deviation 1.00",
        "batch of shape (1, 124, 92, 20)",
        "  scan004.nrrd: 124x92x20, standard deviation 1.00",
    ]


@pytest.mark.parametrize(("shard", "flags"), [(0, []), (1, ["--dali"])])
def test_dali_callback_is_set_up_once_and_reads_its_shard(shard, flags):
    output = run("dali_callback", "--shard-id", shard, *flags).stdout
    assert output.count("set-up ran") == 1
    epochs = [ast.literal_eval(batches) for batches in re.findall(r"epoch \d: (.*)", output)]
    orders = [np.random.default_rng(epoch).permutation(32).reshape(2, 4, 4) for epoch in range(2)]
    assert epochs == [order[shard].tolist() for order in orders]


def test_pandas_frame_delivers_a_million_rows_unpickled():
    output = run("pandas_frame").stdout
    assert "started by fork" in output
    assert "rows: 1000000 " in output
    batches, frame = re.search(r"revenue: (\S+) from the batches, (\S+) from the frame", output).groups()
    assert float(batches) == pytest.approx(float(frame), abs=0.02)


def losses_and_accuracy(output: str) -> tuple[list[float], float]:
    losses = [float(loss) for loss in re.findall(r"epoch \d+: loss (\S+)", output)]
    return losses, float(re.search(r"held-out accuracy: (\S+)", output)[1])


def test_train_torch_learns_the_digits_and_fails_below_the_accuracy_asked_for():
    result = run("train_torch", "--accuracy", 1, status=1, OMP_NUM_THREADS="1")
    assert result.stderr.splitlines()[-1] == "error: the accuracy is below 1.0"
    losses, accuracy = losses_and_accuracy(result.stdout)
    assert accuracy >= 0.96
    assert losses[-1] < losses[0] / 4


def test_train_jax_learns_the_digits_from_sharded_batches():
    output = run("train_jax", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4").stdout
    losses, accuracy = losses_and_accuracy(output)
    assert accuracy >= 0.96
    assert losses[-1] < losses[0] / 4
    assert "on 4 cpu devices, 16 rows on each" in output


def test_jax_overlap_trains_alike_in_both_orders_and_prints_their_difference():
    output = run("jax_overlap", "--repeats", 1).stdout
    runs = re.findall(r"(.+): (\S+) s, of which compiling (\S+) s; first loss (\S+)", output)
    orders, totals, compiling, losses = zip(*runs, strict=True)
    assert orders == ("in sequence", "overlapped")
    assert losses[0] == losses[1]
    assert all(0 < float(part) <= float(total) for part, total in zip(compiling, totals, strict=True))
    saved = float(re.search(r"time saved: (\S+) s", output)[1])
    assert saved == pytest.approx(float(totals[0]) - float(totals[1]), abs=0.02)
