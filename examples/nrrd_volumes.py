"""Load NRRD volumes of differing sizes at batch size 4, padded to the largest in each batch.

Stoker spreads each batch over its executors, so four slow volumes are read on four cores. The volumes are cut
from the brain MRI scans that ship inside nibabel.
"""

import argparse
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any

import nibabel
import nrrd
import numpy as np

import stoker


class Volumes:
    """NRRD files, each scaled to zero mean and unit variance."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*.nrrd"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        volume = nrrd.read(str(self.paths[index]))[0].astype(np.float32)
        return {"name": self.paths[index].name, "volume": (volume - volume.mean()) / volume.std()}


def write_volumes(folder: Path, count: int) -> None:
    """Write the scans in rotation, each trimmed by a different margin."""
    data = files("nibabel") / "tests" / "data"
    anatomical = nibabel.load(str(data / "anatomical.nii")).get_fdata()
    functional = nibabel.load(str(data / "example4d.nii.gz")).get_fdata()
    scans = [anatomical, functional[..., 0], functional[..., 1]]
    for number in range(count):
        margin = number % 8
        volume = scans[number % len(scans)][margin:, margin:, margin:]
        nrrd.write(str(folder / f"scan{number:03}.nrrd"), volume.astype(np.int16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volumes", type=int, default=8)
    parser.add_argument("--workers", type=int, help="default: one for each core")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        write_volumes(Path(folder), args.volumes)
        with stoker.Loader(Volumes(Path(folder)), 4, collate="pad", workers=args.workers) as loader:
            for batch in loader:
                padded = batch["volume"]
                print(f"batch of shape {padded.data.shape}")
                for name, row, (x, y, z) in zip(batch["name"], padded.data, padded.shapes, strict=True):
                    volume = row[:x, :y, :z]  # the sample without its padding
                    print(f"  {name}: {x}x{y}x{z}, standard deviation {volume.std():.2f}")


if __name__ == "__main__":
    main()
