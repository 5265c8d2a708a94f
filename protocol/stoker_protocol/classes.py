"""Brings a class that cannot be imported back to the trainer as itself.

Such a class (from `__main__`, a notebook cell or a function's body) goes by a token: its `id` in the trainer.
Pickling it by value would deliver a look-alike that fails `isinstance`, or overwrite the original's methods.
"""

import contextlib
import gc
import pickle
import sys
import weakref
from collections.abc import Iterable, Iterator

import cloudpickle

_MAX_COPY = 256 << 10
_copies: "weakref.WeakKeyDictionary[type, bytes | None]" = weakref.WeakKeyDictionary()

# In a template or executor, the trainer's classes. None in the trainer, where every class is its own.
_tokens: dict[int, int] | None = None
_classes: "dict[int, type] | weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


@contextlib.contextmanager
def census() -> Iterator[dict[int, int]]:
    """The tokens of all classes, for a fork made within. Counting there would copy every page with a class.

    No class is collected meanwhile, so no later one gets its id.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield {id(cls): id(cls) for cls in _all_classes()}
    finally:
        if collecting:
            gc.enable()


def inherit(tokens: dict[int, int]) -> None:
    """In a fork of the trainer, with its census. `gc.freeze` keeps those classes alive."""
    global _tokens, _classes
    _tokens, _classes = tokens, {}


def adopt(pairs: Iterable[tuple[type, int]]) -> None:
    """Notes the token of each class that came from the trainer."""
    global _tokens, _classes
    _classes = {token: cls for cls, token in pairs}
    _tokens = {id(cls): token for token, cls in _classes.items()}


def token_of(cls: type) -> int | None:
    """None for a class that can be imported, or that the trainer does not have."""
    module = cls.__module__
    if module == "builtins" or (module != "__main__" and _named(module, cls.__qualname__) is cls):
        return None
    if _tokens is None:
        _classes[id(cls)] = cls
        return id(cls)
    return _tokens.get(id(cls))


def find(token: int, module: str, qualname: str, copy: bytes | None = None) -> type:
    cls = _classes.get(token)
    if cls is None or _own_name(cls.__qualname__) != _own_name(qualname):
        cls = _classes[token] = _search(token, module, qualname, copy)
    return cls


def by_value(cls: type) -> bytes | None:
    """None if that fails, or would drag data along."""
    if cls not in _copies:
        try:
            copy: bytes = cloudpickle.dumps(cls)
        except Exception:
            copy = b""
        _copies[cls] = copy if 0 < len(copy) < _MAX_COPY else None
    return _copies[cls]


def _search(token: int, module: str, qualname: str, copy: bytes | None) -> type:
    """A warm job's tokens may come from an earlier trainer. Then the newest class of that name is meant."""
    newest = _newest(token, module, _own_name(qualname))
    if _tokens is not None and id(newest) == token == _tokens.get(token) and newest is not None:
        return newest  # inherited
    if _tokens is not None and copy and (newest is None or not _is_shipped(newest)):
        copied: type = pickle.loads(copy)
        _tokens[id(copied)] = token
        return copied
    if newest is None:
        raise LookupError(f"the class {module}.{qualname} cannot be found")
    return newest if id(newest) == token else _named(module, qualname) or newest


def _newest(token: int, module: str, name: str) -> type | None:
    """Of the classes with that name, the token's own, or else the module's last."""
    alike = [cls for cls in _all_classes() if _own_name(cls.__qualname__) == name]
    found = [cls for cls in alike if id(cls) == token] or [cls for cls in alike if cls.__module__ == module]
    return found[-1] if found else None


def _own_name(qualname: str) -> str:
    """By value, a class loses the rest."""
    return qualname.rpartition(".")[2]


def _is_shipped(cls: type) -> bool:
    """Whether it came with the job, as the one class of its name."""
    return cls.__module__ == "__main__" and id(cls) in (_tokens or ())


def _named(module: str, qualname: str) -> type | None:
    found: object = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, type) else None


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
