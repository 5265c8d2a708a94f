"""What batches should be, worked out in plain Python, and a strict comparison."""

import dataclasses
import logging

import numpy as np


def chunks(items, size):
    items = list(items)
    return [items[start : start + size] for start in range(0, len(items), size)]


def lists(batches):
    """Batches of numbers as lists."""
    return [batch.tolist() for batch in batches]


def flat(batches):
    return [value for batch in batches for value in np.asarray(batch).tolist()]


def fields(node):
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}


def stack(leaves):
    if isinstance(leaves[0], str | bytes) or not isinstance(
        leaves[0], np.ndarray | np.generic | int | float | complex
    ):
        return list(leaves)
    return np.stack([np.asarray(leaf) for leaf in leaves])


def collate(samples, join=stack):
    """The samples' nesting, with `join` of their leaves at each place."""
    first = samples[0]
    if dataclasses.is_dataclass(first):
        return type(first)(**collate([fields(sample) for sample in samples], join))
    if isinstance(first, dict):
        return type(first)({key: collate([sample[key] for sample in samples], join) for key in first})
    if isinstance(first, list | tuple):
        columns = [collate(column, join) for column in zip(*samples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)
    return join(samples)


def batches_of(source, batch_size, join=stack):
    return [collate([source[i] for i in keys], join) for keys in chunks(range(len(source)), batch_size)]


def assert_same(actual, expected, path="batches"):
    """Equal in type, nesting, order of keys, dtype (byte order aside), shape and value."""
    assert type(actual) is type(expected), f"{path} is {type(actual)}, not {type(expected)}"
    if isinstance(expected, np.ndarray):
        assert actual.dtype.newbyteorder("=") == expected.dtype.newbyteorder("="), path
        assert actual.shape == expected.shape, path
        plain = type(actual) is np.ndarray and actual.dtype == expected.dtype and not actual.dtype.hasobject
        if not (plain and actual.tobytes() == expected.tobytes()):  # which is far quicker
            np.testing.assert_array_equal(actual, expected, err_msg=path)
    elif dataclasses.is_dataclass(expected):
        assert_same(fields(actual), fields(expected), path)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key, value in expected.items():
            assert_same(actual[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for place, value in enumerate(expected):
            assert_same(actual[place], value, f"{path}[{place}]")
    else:
        assert actual == expected, path


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
