"""Brings a class that cannot be imported back to the trainer as itself.

Such a class (from `__main__`, a notebook cell or a function's body) goes by a token: its `id` in the trainer.
Pickling it by value would deliver a look-alike that fails `isinstance`, or overwrite the original's methods.
"""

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
# In a fork, where `_tokens` is filled as it is asked: classes that are known not to be the trainer's.
_made_here: "weakref.WeakValueDictionary[int, type] | None" = None
_freeze, _unfreeze = gc.freeze, gc.unfreeze


def inherit(*, at_once: bool) -> None:
    """In a fork of the trainer that has called `gc.freeze`, which keeps the trainer's classes alive.

    They are the frozen ones. To list them would write to each, and so copy thousands of pages. So that stays
    true, later calls of `gc.freeze` and `gc.unfreeze` first note what they are about to blur. A
    set-up may call them under other names, and takes long anyway, so ahead of one they are listed `at_once`.
    """
    global _tokens, _classes, _made_here
    _tokens, _classes, _made_here = {}, {}, weakref.WeakValueDictionary()
    gc.freeze, gc.unfreeze = _noting_freeze, _noting_unfreeze
    if at_once:
        _list_inherited()


def _noting_freeze() -> None:
    _note_unfrozen()
    _freeze()


def _noting_unfreeze() -> None:
    _list_inherited()
    _unfreeze()


def _list_inherited() -> None:
    global _made_here
    if _made_here is not None and _tokens is not None:
        _note_unfrozen()
        _tokens.update({id(cls): id(cls) for cls in _all_classes() if id(cls) not in _made_here})
        _made_here = None


def _note_unfrozen() -> None:
    if _made_here is not None:
        _made_here.update({id(each): each for each in gc.get_objects() if issubclass(type(each), type)})


def _trainers_token(cls: type) -> int | None:
    assert _tokens is not None
    if id(cls) not in _tokens and _made_here is not None and id(cls) not in _made_here:
        if any(id(cls) in map(id, gc.get_objects(generation)) for generation in (0, None)):
            _made_here[id(cls)] = cls
        else:
            _tokens[id(cls)] = id(cls)
    return _tokens.get(id(cls))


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
    return _trainers_token(cls)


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
    if _tokens is not None and newest is not None and id(newest) == token == _trainers_token(newest):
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
    return cls.__module__ == "__main__" and _trainers_token(cls) is not None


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
