"""From a batch's samples to the batch, by a built-in collate or the user's."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker_protocol import collations, plain_types
from stoker_protocol.arguments import show
from stoker_protocol.collate import Mismatch
from stoker_worker.executor.copying import Copier, Unfit
from stoker_worker.executor.sampling import failure
from stoker_worker.process import task_warnings

_advice_due = 0.0


def built_in(how: Any, keys: Sequence[Any], samples: Sequence[Any]) -> Any:
    """None if "concat" is left with nothing. The samples have been through a Copier."""
    if how == "concat":
        for key, sample in zip(keys, samples, strict=True):
            if type(sample) not in (list, tuple):
                summary = f'is a {type(sample).__name__}, but collate="concat" needs a list of samples'
                raise failure(Unfit(summary), 0, key)
        keys = [key for key, sample in zip(keys, samples, strict=True) for _ in sample]
        samples = [item for sample in samples for item in sample]
    if not samples:
        return None
    if how in ("stack", "pad"):
        _advise(how, samples[0])
    try:
        return collations.apply("stack" if how == "concat" else how, samples)
    except Mismatch as mismatch:
        raise failure(Unfit(mismatch.summary(show(keys[0]))), 0, keys[mismatch.other]) from None


def of_items(how: Any, keys: Sequence[Any], result: Any) -> Any:
    """Collates what `__getitems__` returned."""
    if not isinstance(result, list | tuple | np.ndarray) and not hasattr(result, "unbind"):
        raise Unfit(
            f"is the first of a batch whose __getitems__ returned a {type(result).__name__}, not a list of "
            "samples. To deliver that as it is, pass collate=lambda batch: batch"
        )
    return _of_list(how, keys if len(keys) == len(result) else [keys[0]] * len(result), result)


def of_callback(how: Any, iteration: int, result: Any) -> Any:
    """Collates what a batch callback returned: DALI's give a list of samples for each of their outputs."""
    if type(result) is tuple:
        return tuple(of_callback(how, iteration, output) for output in result)
    if type(result) is list and result:
        return _of_list(how, [iteration] * len(result), result)
    return as_it_is(result)


def as_it_is(result: Any) -> Any:
    return Copier(None, 1).take(result, copy=False)


def _of_list(how: Any, keys: Sequence[Any], items: Any) -> Any:
    copier = Copier(how, len(keys))
    samples = []
    for key, item in zip(keys, items, strict=True):
        try:
            samples.append(copier.take(item, copy=False))
        except Unfit as error:
            raise failure(error, 0, key) from None
    return built_in(how, keys, samples)


def _advise(how: str, sample: Any) -> None:
    """It looks at one sample a second at most, so that it costs nothing."""
    global _advice_due
    if (now := time.monotonic()) >= _advice_due:
        _advice_due = now + 1.0
        for text in plain_types.surprises(sample):
            task_warnings.warn(
                f'under collate="{how}", {text}. collate=stoker.{how.title()}() gives arrays instead'
            )


def advise_again() -> None:
    """For a new loader."""
    global _advice_due
    _advice_due = 0.0
