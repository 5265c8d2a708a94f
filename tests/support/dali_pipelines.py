"""Small DALI pipelines on the CPU. DALI is imported by the first test that needs it, not by collection."""

import importlib

import numpy as np

import stoker


def dali():
    importlib.import_module("stoker.dali")
    return importlib.import_module("nvidia.dali")


class Indices:
    """Each sample is its epoch and its index."""

    def __init__(self, length):
        self.length, self.epoch = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.array([self.epoch, index])

    def set_epoch(self, epoch):
        self.epoch = epoch

    def callback(self):
        """The same samples from a source that has no length."""

        def sample(info):
            if info.idx_in_epoch >= self.length:
                raise StopIteration
            return np.array([info.epoch_idx, info.idx_in_epoch])

        return stoker.Callback(sample)


def pipeline_of(source, batch_size, settings=None, *, operator=None, **options):
    """A pipeline whose outputs are those of one external source, by default Stoker's."""
    with dali().Pipeline(batch_size, 1, None, **settings or {}) as pipeline:
        outputs = (operator or stoker.dali.external_source)(source, **options)
        pipeline.set_outputs(*(outputs if isinstance(outputs, list) else [outputs]))
    return pipeline


def rows(output):
    return [np.asarray(sample).tolist() for sample in output]


def take(pipeline, count, read=rows):
    """Batches, each a list of outputs."""
    return [list(map(read, pipeline.run())) for _ in range(count)]


def epoch_of(pipeline, read=rows):
    """The batches up to StopIteration, and then a reset."""
    batches = []
    try:
        while len(batches) < 100:
            batches += take(pipeline, 1, read)
    except StopIteration:
        pipeline.reset()
        return batches
    raise AssertionError("the epoch does not end")


def first_outputs(epoch):
    return [batch[0] for batch in epoch]
