"""A stream's own state as JSON that gives back exactly what went in, and runs no code when it is read.

What JSON lacks becomes a one-key object: `{"$tuple": [...]}`, `$set`, `$dict`, `$bytes`, `$float`, `$array`,
`$scalar`. Saved states hold this text, so it is part of their format.
"""

import base64
import json
import math
from typing import Any

import numpy as np

from stoker_protocol.arrays import as_array, as_tensor, is_tensor


class NotJSON(Exception):
    pass


def dumps(value: Any) -> str:
    return json.dumps(_tagged(value), separators=(",", ":"))


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    cls = type(value)
    if value is None or cls in (bool, int, str):
        return value
    if cls is float:
        return value if math.isfinite(value) else {"$float": str(value)}
    if cls is list:
        return [_tagged(item) for item in value]
    if cls in (tuple, set):
        return {f"${cls.__name__}": [_tagged(item) for item in value]}
    if cls is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {"$dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    array = np.asarray(value) if isinstance(value, np.generic) else as_array(value)
    if array is None or array.dtype.kind not in "biufcSUmM":
        raise NotJSON(f"holds a {cls.__name__}: use JSON's types, tuples, sets, bytes and arrays")
    tag = "$scalar" if isinstance(value, np.generic) else "$tensor" if is_tensor(value) else "$array"
    return {tag: [array.dtype.str, list(array.shape), base64.b64encode(array.tobytes()).decode()]}


def _untagged(found: dict[str, Any]) -> Any:
    match list(found.items()):
        case [("$tuple", items)]:
            return tuple(items)
        case [("$set", items)]:
            return set(items)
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
