"""`stoker.split`: another library's streaming dataset as `Streams`."""

import warnings
from typing import Any, Literal

from stoker_protocol.arguments import show
from stoker_protocol.sources import Streams
from stoker_protocol.split_datasets import DatasetParts
from stoker_protocol.split_webdataset import WebDatasetParts


def split(
    dataset: Any, count: int, *, resume: Literal["replay", "state"] = "replay", retries: int = 0
) -> Streams:
    """A Hugging Face `IterableDataset` or a WebDataset as `count` streams, which give each sample once.

    Raises ValueError for a dataset that cannot be split so. `resume` and `retries` are those of `Streams`.
    """
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(dataset).__mro__}
    parts: DatasetParts | WebDatasetParts
    if ("datasets", "IterableDataset") in classes:
        parts = DatasetParts(dataset)
    elif ("webdataset", "DataPipeline") in classes:
        if resume == "state":
            raise ValueError('a WebDataset has no state_dict, so it needs resume="replay"')
        parts = WebDatasetParts(dataset)
    else:
        raise TypeError(
            f"dataset must be a Hugging Face IterableDataset or a WebDataset, not {show(type(dataset))}. "
            "From a dict of datasets, pick one. A dataset with __len__ and __getitem__ needs no split: pass "
            "it to the Loader. For any other, use stoker.Streams"
        )
    streams = Streams(parts, count, resume=resume, retries=retries)
    if text := parts.repeated_work(streams.count):
        warnings.warn(text, stacklevel=2)
    return streams
