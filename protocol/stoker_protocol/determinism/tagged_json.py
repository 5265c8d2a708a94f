"""A stream's own state as JSON that gives back exactly what went in, and runs no code when it is read.

What JSON lacks becomes a one-key object: `{"$tuple": [...]}`, `$set`, `$dict`, `$bytes`, `$float`, `$array`,
`$scalar`, `$tensor`, and one named after each of the other containers below. Saved states hold this text, so
it is part of their format.
"""

import base64
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker_protocol.arrays import as_array, as_tensor, is_tensor

_FACTORIES = {
    cls.__name__: cls for cls in (bool, int, float, str, list, set, dict, Counter, OrderedDict, deque)
}
_AS_THEY_ARE = frozenset({type(None), bool, int, str})


class NotJSON(Exception):
    pass


def dumps(value: Any, on_loss: Callable[[type], object] = lambda cls: None) -> str:
    """`on_loss` hears of each class of dict that will come back as a plain one."""
    return json.dumps(_tagged(value, on_loss), separators=(",", ":"))


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: Any, on_loss: Callable[[type], object]) -> Any:
    cls = type(value)
    if cls in _AS_THEY_ARE:
        return value
    if cls is float:
        return value if math.isfinite(value) else {"$float": str(value)}
    if cls is list:
        if _AS_THEY_ARE.issuperset(map(type, value)):
            return value
        return [_tagged(item, on_loss) for item in value]
    if cls is deque:
        return {"$deque": [_tagged(list(value), on_loss), value.maxlen]}
    if cls in (tuple, set, frozenset):
        return {f"${cls.__name__}": [_tagged(item, on_loss) for item in value]}
    if cls is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if cls in (Counter, OrderedDict):
        return {f"${cls.__name__}": _tagged(dict(value), on_loss)}
    if cls is defaultdict and value.default_factory in _FACTORIES.values():
        return {"$defaultdict": [value.default_factory.__name__, _tagged(dict(value), on_loss)]}
    if isinstance(value, dict):
        if cls is not dict:
            on_loss(cls)
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: _tagged(item, on_loss) for key, item in value.items()}
        return {"$dict": [[_tagged(key, on_loss), _tagged(item, on_loss)] for key, item in value.items()]}
    array = np.asarray(value) if isinstance(value, np.generic) else as_array(value)
    if array is None or array.dtype.kind not in "biufcSUmM":
        raise NotJSON(f"holds a {cls.__name__}: use JSON's types, tuples, sets, deques, bytes and arrays")
    tag = "$scalar" if isinstance(value, np.generic) else "$tensor" if is_tensor(value) else "$array"
    return {tag: [array.dtype.str, list(array.shape), base64.b64encode(array.tobytes()).decode()]}


def _untagged(found: dict[str, Any]) -> Any:
    match list(found.items()):
        case [("$tuple", items)]:
            return tuple(items)
        case [("$set", items)]:
            return set(items)
        case [("$frozenset", items)]:
            return frozenset(items)
        case [("$deque", [items, length])]:
            return deque(items, length)
        case [("$Counter" | "$OrderedDict" as tag, items)]:
            return _FACTORIES[tag[1:]](items)
        case [("$defaultdict", [factory, items])]:
            return defaultdict(_FACTORIES[factory], items)
        case [("$dict", items)]:
            return dict(items)
        case [("$bytes", text)]:
            return base64.b64decode(text)
        case [("$float", text)]:
            return float(text)
        case [("$array" | "$scalar" | "$tensor" as tag, [dtype, shape, text])]:
            array = np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
            return array if tag == "$array" else as_tensor(array) if tag == "$tensor" else array[()]
    return found
