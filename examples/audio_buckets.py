"""Batch recordings of like length, so that little of a batch is padding, and report how much is.

Only the files' headers are read to form the batches. A batch is then decoded for the rank that wants it.

Without DIR this cuts clips of many lengths from the sound effects and the music that ship inside pygame-ce
(the pygame community, LGPL 2.1).
"""

import argparse
import math
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from scipy import signal

import stoker

RATE = 16_000
SUFFIXES = {".flac", ".mp3", ".ogg", ".wav"}
SOUNDS = "boom.wav car_door.wav house_lo.wav punch.wav secosmic_lo.wav whiff.wav"


class Recording(NamedTuple):
    path: Path
    length: int  # in frames, at RATE


def measure(path: Path) -> Recording:
    header = soundfile.info(path)
    return Recording(path, math.ceil(header.frames * RATE / header.samplerate))


def decode(batch: list[Recording]) -> list[np.ndarray]:
    """Each as one channel at RATE."""
    sounds = (soundfile.read(recording.path, dtype="float32", always_2d=True) for recording in batch)
    return [signal.resample_poly(frames.mean(axis=1), RATE, rate) for frames, rate in sounds]


def write_clips(folder: Path, count: int = 240) -> None:
    data = Path(str(metadata.distribution("pygame-ce").locate_file("pygame/examples/data")))
    sounds = [soundfile.read(data / name) for name in SOUNDS.split()]
    for number, share in enumerate(np.random.default_rng(0).uniform(0.3, 1, count)):
        frames, rate = sounds[number % len(sounds)]
        soundfile.write(folder / f"{number:04}.wav", frames[: int(share * len(frames))], rate)


def stream(folder: Path, args: argparse.Namespace) -> None:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        sys.exit(f"error: no recordings under {folder} (looked for {' '.join(sorted(SUFFIXES))})")
    budget = args.seconds * RATE
    batches = (
        stoker.Pipeline(paths)
        .map(measure)
        .filter(lambda recording: 0 < recording.length <= budget)
        .bucket(budget, size=lambda recording: recording.length)
        .map(decode)
    )
    with stoker.Loader(batches, None, shuffle=True, collate="pad", workers=args.workers) as loader:
        for waves, shapes in loader:
            shortest, longest = shapes.min() / RATE, shapes.max() / RATE
            print(f"batch of shape {waves.shape}: {shortest:.2f} to {longest:.2f} s")
        (counts,) = loader.stats()["sources"].values()

    sound, padding = counts["tokens"], counts["padding"]  # in the unit of `size`
    print(f"recordings: {counts['records']}, of which empty or too long: {counts['filtered']}")
    print(f"frames of sound: {sound}, of padding: {padding} ({padding / max(1, sound + padding):.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", nargs="?", type=Path, metavar="DIR", help="searched recursively")
    parser.add_argument("--seconds", type=float, default=15, help="the most in a batch, padding included")
    parser.add_argument("--workers", type=int, help="default: one for each core")
    args = parser.parse_args()

    if args.dir:
        stream(args.dir, args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            write_clips(Path(folder))
            stream(Path(folder), args)


if __name__ == "__main__":
    main()
