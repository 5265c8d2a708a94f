"""Brings a class that cannot be imported back to the trainer as itself.

Such a class (from `__main__`, a notebook cell or a function's body) goes by a token: its `id` in the trainer.
Pickling it by value would deliver a look-alike that fails `isinstance`, or overwrite the original's methods.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator

# In a template or executor, the trainer's classes. None in the trainer, where every class is its own.
_tokens: dict[int, int] | None = None
_classes: "dict[int, type] | weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


def inherit() -> None:
    """In a fork of the trainer: the classes that exist now are the trainer's."""
    adopt((cls, id(cls)) for cls in _all_classes())


def adopt(pairs: Iterable[tuple[type, int]]) -> None:
    """Notes the token of each class that came from the trainer."""
    global _tokens, _classes
    _classes = {token: cls for cls, token in pairs}
    _tokens = {id(cls): token for token, cls in _classes.items()}


def token_of(cls: type) -> int | None:
    """None for a class that can be imported, or that the trainer does not have."""
    found: object = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    if (found is cls and cls.__module__ != "__main__") or cls.__module__ == "builtins":
        return None
    if _tokens is None:
        _classes[id(cls)] = cls
        return id(cls)
    return _tokens.get(id(cls))


def find(token: int, qualname: str) -> type:
    cls = _classes.get(token) or next((cls for cls in _all_classes() if id(cls) == token), None)
    if cls is None or cls.__qualname__.rpartition(".")[2] != qualname.rpartition(".")[2]:
        raise LookupError(f"the class {qualname} no longer exists in the trainer")
    _classes[token] = cls
    return cls


def _all_classes() -> Iterator[type]:
    seen: set[int] = set()
    stack: list[type] = [object]
    while stack:
        subclasses: list[type] = type.__subclasses__(stack.pop())
        for cls in subclasses:
            if id(cls) not in seen:
                seen.add(id(cls))
                stack.append(cls)
                yield cls
