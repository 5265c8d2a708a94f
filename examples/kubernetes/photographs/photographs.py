"""The source, which runs on the workers. It needs Pillow there, and not torch."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import stoker

SIZE = 64
SUFFIXES = {".jpeg", ".jpg", ".png", ".webp"}


class Photographs:
    """Random square crops of the files `root/CLASS/NAME.jpg`, each with the number of its class."""

    def __init__(self, root: Path) -> None:
        self.paths = sorted(path for path in root.glob("*/*") if path.suffix.lower() in SUFFIXES)
        if not self.paths:
            raise FileNotFoundError(f"there are no photographs such as {root}/CLASS/NAME.jpg")
        names = sorted({path.parent.name for path in self.paths})
        self.classes = {name: label for label, name in enumerate(names)}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, rng = self.paths[index], stoker.rng()
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
        side = min(image.size) * rng.uniform(0.6, 1.0)
        left, top = rng.uniform(0, image.width - side), rng.uniform(0, image.height - side)
        crop = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))
        return np.asarray(ImageOps.mirror(crop) if rng.random() < 0.5 else crop), self.classes[
            path.parent.name
        ]
