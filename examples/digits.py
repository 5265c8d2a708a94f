"""The handwritten digits that the training examples share, and their command line.

These are the 1,797 images of 8x8 pixels that ship inside scikit-learn, from "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998).
"""

import argparse
import sys

import numpy as np
from scipy import ndimage

import stoker

SIDE, CLASSES = 8, 10
HELD_OUT = 384
BATCH_SIZE = 64


class Digits:
    """Images from 0 to 1, with their labels. Those for training are turned, scaled and moved at random."""

    def __init__(self, *, train: bool) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        order = np.random.default_rng(0).permutation(len(digits.target))
        chosen = order[HELD_OUT:] if train else order[:HELD_OUT]
        self.images = (digits.images[chosen] / 16).astype(np.float32)
        self.labels = digits.target[chosen]
        self.train = train

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image = self.images[index]
        return distort(image, stoker.rng()) if self.train else image, int(self.labels[index])


def distort(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    angle, scale = rng.uniform(-0.15, 0.15), rng.uniform(0.9, 1.1)
    matrix = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    centre = np.full(2, (SIDE - 1) / 2)
    offset = centre - matrix @ centre + rng.uniform(-0.5, 0.5, 2)
    return ndimage.affine_transform(image, matrix, offset, order=1, mode="grid-constant")


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--accuracy", type=float, default=0.96, help="fail below this on held-out digits")
    parser.add_argument("--workers", type=int, help="default: one for each core")
    return parser.parse_args()


def judge(correct: int, needed: float) -> None:
    print(f"held-out accuracy: {correct / HELD_OUT:.3f} ({correct} of {HELD_OUT})")
    if correct / HELD_OUT < needed:
        sys.exit(f"error: the accuracy is below {needed}")
