"""A source with several faults, for the profiler to find: `stoker profile examples.slow_source:Scans`."""

import time

import numpy as np


def list_files(count):
    time.sleep(1.5)  # as a walk over a network file system would
    return [f"/data/scans/{number:07}.npy" for number in range(count)]


def read(index):
    time.sleep(0.9 if index == 77 else 0.001)  # one file is on cold storage
    return np.random.default_rng(index).random((256, 256), np.float32)


def denoise(image):
    spectrum = np.fft.rfft2(image)
    return np.fft.irfft2(spectrum * (np.abs(spectrum) > np.median(np.abs(spectrum))))


class Scans:
    def __init__(self):
        self.files = list_files(500)
        self.atlas = {"labels": np.zeros((400, 400, 256), np.uint8), "spacing": (1.0, 1.0, 2.5)}

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return denoise(read(index)), index % 2
