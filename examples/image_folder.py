"""Stream a folder of images: decode, crop at random, flip at random, and report the speed.

Without DIR this streams photographs that ship inside scikit-image: Eileen Collins and the Hubble deep field
(NASA), a rocket (SpaceX), all in the public domain, and a cat (Stefan van der Walt), a cup of coffee (Rachel
Michetti) and a cameraman (Lav Varshney), all CC0.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import stoker

SIZE = 224
SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
PHOTOGRAPHS = "astronaut.png camera.png chelsea.png coffee.png hubble_deep_field.jpg rocket.jpg"


class ImageFolder:
    """Random square crops of images. An image's class is the top sub-folder that holds it."""

    def __init__(self, root: Path, paths: list[Path]) -> None:
        names = [path.relative_to(root).parent.parts[:1] for path in paths]
        self.classes = {name: label for label, name in enumerate(sorted(set(names)))}
        self.items = [(path, self.classes[name]) for path, name in zip(paths, names, strict=True)]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, label = self.items[index]
        image = decode(path)
        rng = stoker.rng()  # this sample's own generator: the same crop with any number of workers
        side = min(image.size) * rng.uniform(0.6, 1.0)
        left, top = rng.uniform(0, image.width - side), rng.uniform(0, image.height - side)
        crop = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))
        return np.asarray(ImageOps.mirror(crop) if rng.random() < 0.5 else crop), label


def decode(path: Path) -> Image.Image:
    """The image as upright 8-bit RGB."""
    try:
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # convert() would clip 16-bit grey to white
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            return image.convert("RGB")
    except Exception as error:  # Pillow's errors are of many types, and few of them name the file
        raise OSError(f"cannot read {path}: {error}") from error


def find_images(root: Path) -> list[Path]:
    """Every image under `root`, hidden ones aside. A folder that links lead to twice is entered once."""
    paths, entered = [], set()
    for folder, subfolders, names in os.walk(root, onerror=logging.warning, followlinks=True):
        if os.path.realpath(folder) in entered:
            subfolders.clear()
            continue
        entered.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    return [path for path in paths if path.suffix.lower() in SUFFIXES]


def write_photographs(root: Path) -> Path:
    for name in PHOTOGRAPHS.split():
        folder = root / Path(name).stem
        folder.mkdir()
        decode(Path(str(files("skimage") / "data" / name))).save(folder / "photograph.jpg", quality=90)
    return root


def stream(root: Path, repeat: int, args: argparse.Namespace) -> None:
    if not os.path.isdir(root):
        sys.exit(f"error: {root} is not a folder")
    paths = find_images(root)
    if not paths:
        sys.exit(f"error: no images under {root} (looked for {' '.join(sorted(SUFFIXES))})")
    dataset = ImageFolder(root, paths * repeat)
    print(f"files: {len(paths)}, classes: {len(dataset.classes)}", flush=True)

    started = time.perf_counter()
    loader = stoker.Loader(
        dataset,
        args.batch_size,
        shuffle=True,
        shard="auto",  # under srun, mpirun or torchrun, each rank gets its own part
        even=False,
        workers=args.workers,
        on_error="skip",
        max_errors=len(dataset),
    )
    with loader, logging_redirect_tqdm(), tqdm(total=len(loader), unit=" batches") as bar:
        for step, (images, _labels) in enumerate(loader):
            if step == 0 and args.preview:
                Image.fromarray(np.hstack(images[:16])).save(args.preview)
            bar.update()
        seconds = time.perf_counter() - started
        stats = loader.stats()

    if not stats["samples"]:
        sys.exit(f"error: none of the images under {root} could be read")
    print(f"images: {stats['samples']}, skipped: {stats['skipped']}, workers: {stats['workers']}")
    print(f"time to first batch: {stats['first_batch_seconds']:.2f} s")
    print(f"throughput: {stats['samples'] / seconds:.0f} images/s, start-up included")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", nargs="?", type=Path, metavar="DIR", help="searched recursively")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, help="default: one for each core")
    parser.add_argument("--repeat", type=int, help="crops of each image (default: 1 with DIR, else 400)")
    parser.add_argument("--preview", type=Path, metavar="FILE", help="save the first crops as one image")
    args = parser.parse_args()
    if args.repeat is not None and args.repeat < 1:
        parser.error("--repeat must be at least 1")
    logging.basicConfig(format="%(message)s")

    if args.dir:
        stream(Path(os.path.expanduser(args.dir)), args.repeat or 1, args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            stream(write_photographs(Path(folder)), args.repeat or 400, args)


if __name__ == "__main__":
    main()
