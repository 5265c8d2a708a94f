"""The nesting of a sample: which types are containers, and how each is taken apart and put together."""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Node(enum.Enum):
    SEQUENCE = enum.auto()
    NAMEDTUPLE = enum.auto()
    DICT = enum.auto()
    DATACLASS = enum.auto()


class Tree(NamedTuple):
    """A container and what is below it. None stands for a leaf."""

    cls: type
    keys: Sequence[Any]
    children: tuple["Tree | None", ...]


@functools.lru_cache(1024)
def node_of(cls: type) -> Node | None:
    """None for a leaf."""
    if cls is list or cls is tuple:
        return Node.SEQUENCE
    if issubclass(cls, dict):
        return Node.DICT
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Node.NAMEDTUPLE
    return Node.DATACLASS if dataclasses.is_dataclass(cls) else None


def split(value: Any, node: Node) -> tuple[Sequence[Any], Sequence[Any]]:
    """A container's keys and values."""
    if node is Node.SEQUENCE:
        return range(len(value)), value
    if node is Node.NAMEDTUPLE:
        return value._fields, value
    if node is Node.DATACLASS:
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
        value = fields | getattr(value, "__dict__", {})  # with what __post_init__ added
    return tuple(value), tuple(value.values())


def build(cls: Any, keys: Sequence[Any], values: list[Any]) -> Any:
    """The inverse of `split`. Constructors are passed by, since they may check for one sample's types."""
    if cls is list:
        return values
    if cls is tuple:
        return tuple(values)
    if cls is dict:
        return dict(zip(keys, values, strict=True))
    node = node_of(cls)
    if node is Node.NAMEDTUPLE:
        return tuple.__new__(cls, values)
    if node is Node.DATACLASS:
        made, put = object.__new__(cls), object.__setattr__
    else:
        try:
            made = cls()  # a dict with attribute access wires that up here
        except TypeError:
            made = cls.__new__(cls)
        put = cls.__setitem__
    for key, value in zip(keys, values, strict=True):
        put(made, key, value)
    return made


def flatten(value: Any, leaves: list[Any]) -> Tree | None:
    """Appends the leaves of `value` to `leaves`."""
    cls: type = type(value)
    node = node_of(cls)
    if node is None:
        leaves.append(value)
        return None
    keys, values = split(value, node)
    return Tree(cls, keys, tuple([flatten(child, leaves) for child in values]))


def unflatten(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    values = [next(leaves) if child is None else unflatten(child, leaves) for child in tree.children]
    return build(tree.cls, tree.keys, values)
