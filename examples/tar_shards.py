"""Stream JPEGs from tar shards in WebDataset's convention: decode, crop at random, and report the speed.

    python examples/tar_shards.py 's3://bucket/train-{0000..0146}.tar' --cache /scratch/shards

Without URL this writes shards to a temporary folder, of the photographs that image_folder.py credits.
"""

import argparse
import io
import json
import tarfile
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from image_folder import PHOTOGRAPHS
from PIL import Image

import stoker

SIZE = 224


def random_crop(record: dict[str, Any]) -> dict[str, Any]:
    """A record has its `__key__`, and the bytes of each of its files under that file's extension."""
    image = Image.open(io.BytesIO(record["jpg"])).convert("RGB")
    rng = stoker.rng()  # this sample's own generator: the same crop with any number of workers
    side = min(image.size) * rng.uniform(0.6, 1.0)
    left, top = rng.uniform(0, image.width - side), rng.uniform(0, image.height - side)
    crop = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))
    return {"image": np.asarray(crop), "label": int(record.get("cls", -1))}


def write_shards(folder: Path, shards: int = 4, each: int = 48) -> None:
    """Write the photographs in rotation, each as a class of its own."""
    jpegs = []
    for name in PHOTOGRAPHS.split():
        with Image.open(str(files("skimage") / "data" / name)) as image:
            image.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=90)
        jpegs.append(jpeg.getvalue())
    for shard in range(shards):
        with tarfile.open(folder / f"photographs-{shard:04}.tar", "w") as archive:
            for number in range(shard * each, (shard + 1) * each):
                label = number % len(jpegs)
                for extension, content in (("jpg", jpegs[label]), ("cls", b"%d" % label)):
                    member = tarfile.TarInfo(f"{number:06}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def stream(url: str, args: argparse.Namespace) -> None:
    crops = stoker.read(url, storage_options=args.storage_options, cache=args.cache).map(random_crop)
    with stoker.Loader(crops, args.batch_size, shuffle=True, shard="auto", workers=args.workers) as loader:
        for epoch in range(args.epochs):
            started, labels = time.perf_counter(), []
            for batch in loader:
                if args.preview and not labels:
                    Image.fromarray(np.hstack(batch["image"][:16])).save(args.preview)
                labels += batch["label"].tolist()
            speed = len(labels) / (time.perf_counter() - started)
            print(f"epoch {epoch}: {len(labels)} images of {len(set(labels))} classes, {speed:.0f} images/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "url", nargs="?", metavar="URL", help="a file, folder or pattern, local or on a store"
    )
    parser.add_argument(
        "--cache", metavar="DIR", help="keep what comes from the store, for later epochs and runs"
    )
    parser.add_argument("--storage-options", type=json.loads, metavar="JSON", help='such as {"anon": true}')
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, help="default: one for each core")
    parser.add_argument(
        "--preview", type=Path, metavar="FILE", help="save an epoch's first crops as one image"
    )
    args = parser.parse_args()

    if args.url:
        stream(args.url, args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            write_shards(Path(folder))
            stream(folder, args)


if __name__ == "__main__":
    main()
