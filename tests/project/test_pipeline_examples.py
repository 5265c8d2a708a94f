"""The examples of pipelines for images and audio, run as a user runs them."""

import json
import re
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pytest
import soundfile
from coordination import free_port, wait_until
from file_server import OFFLINE, s3_options
from PIL import Image
from test_examples import run

pytestmark = [pytest.mark.long, pytest.mark.timeout(150)]


@pytest.fixture
def moto(tmp_path):
    """Its URL and its log of requests."""
    pytest.importorskip("moto", reason="the extra `libraries` is not installed")
    port, log = free_port(), tmp_path / "moto.log"
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            wait_until(lambda: "Running on" in log.read_text(), "moto to listen")
            yield f"http://127.0.0.1:{port}", log
        finally:
            server.kill()


def test_tar_shards_streams_the_photographs():
    assert re.fullmatch(
        r"epoch 0: 192 images of 6 classes, \d+ images/s\n", run("tar_shards", "--epochs", 1).stdout
    )


def test_tar_shards_reads_webdatasets_shards_from_s3_once_and_then_from_its_cache(tmp_path, moto):
    import requests
    import webdataset

    url, log = moto
    with webdataset.ShardWriter(str(tmp_path / "%04d.tar"), maxcount=4) as writer:
        for number in range(12):
            jpeg = (files("skimage") / "data" / "rocket.jpg").read_bytes()
            writer.write({"__key__": f"rockets/{number}", "jpg": jpeg, "cls": number})
    with requests.Session() as session:
        session.trust_env = False
        session.put(f"{url}/photos").raise_for_status()
        for shard in tmp_path.glob("*.tar"):
            session.put(f"{url}/photos/{shard.name}", shard.read_bytes()).raise_for_status()

    def crops_and_reads(workers):
        before, preview = len(log.read_text()), tmp_path / f"{workers}.png"
        store = "--storage-options", json.dumps(s3_options(url)), "--cache", tmp_path / "cache"
        arguments = "s3://photos/*.tar", *store, "--workers", workers, "--preview", preview
        assert run("tar_shards", *arguments, **OFFLINE).stdout.count("12 images of 12 classes") == 2
        with Image.open(preview) as image:
            crops = [crop.tobytes() for crop in np.hsplit(np.asarray(image), 12)]
        return crops, sorted(re.findall(r"GET /photos/(\d+)\.tar", log.read_text()[before:]))

    crops, reads = crops_and_reads(workers=2)
    assert len(set(crops)) == 12 and reads == ["0000", "0001", "0002"]
    assert crops_and_reads(workers=1) == (crops, [])


def shapes_sound_and_padding(output):
    shapes = [(int(count), int(length)) for count, length in re.findall(r"shape \((\d+), (\d+)\)", output)]
    return shapes, *map(int, re.search(r"sound: (\d+), of padding: (\d+)", output).groups())


def test_audio_buckets_pads_little_and_says_how_much():
    shapes, sound, padding = shapes_sound_and_padding(run("audio_buckets").stdout)
    sizes = [count * length for count, length in shapes]
    assert sum(count for count, _ in shapes) == 240 and max(sizes) <= 15 * 16_000
    assert sound + padding == sum(sizes) and 0 < padding < 0.08 * sum(sizes)


def test_audio_buckets_reads_a_folder_of_any_rates_and_leaves_out_what_cannot_fit(tmp_path):
    (tmp_path / "speaker").mkdir()
    for name, seconds, rate, channels in [
        ("speaker/stereo.FLAC", 1, 44_100, 2),
        ("speaker/phone.wav", 0.75, 8000, 1),
        ("short.wav", 0.25, 16_000, 1),
        ("long.wav", 3, 16_000, 1),
        ("empty.wav", 0, 16_000, 1),
    ]:
        soundfile.write(tmp_path / name, np.zeros((int(seconds * rate), channels)), rate)
    (tmp_path / "speaker/transcript.txt").touch()
    output = run("audio_buckets", tmp_path, "--seconds", 2).stdout
    shapes, sound, padding = shapes_sound_and_padding(output)
    assert (sorted(shapes), sound, padding) == ([(1, 4000), (2, 16_000)], 32_000, 4000)
    assert "recordings: 5, of which empty or too long: 2" in output
