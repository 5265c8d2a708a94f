"""The bytes of every message that crosses the network, as each release has sent them.

A file in records/ is never edited. A release adds one: `python tests/frozen/test_wire_bytes.py > FILE`.
"""

import itertools
import json
import typing
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect, msgpack

from stoker_protocol.messages import wire

RELEASES = sorted(Path(__file__).with_name("records").glob("wire_*.json"))
MESSAGES = wire.ToWorker | wire.FromWorker
AS_RELEASED = {"unused": "brisk"}


def examples(kind, numbers):
    """Values of that type in which no two fields are alike, with each member of a union in one of them."""
    match kind:
        case inspect.StructType():
            fields = [examples(field.type, numbers) for field in kind.fields]
            count = max(map(len, fields), default=1)
            return [kind.cls(*(values[at % len(values)] for values in fields)) for at in range(count)]
        case inspect.UnionType():
            return [value for member in kind.types for value in examples(member, numbers)]
        case inspect.TupleType():
            return [tuple(examples(item, numbers)[0] for item in kind.item_types)]
        case inspect.VarTupleType() | inspect.ListType():
            return [(list if type(kind) is inspect.ListType else tuple)(examples(kind.item_type, numbers))]
        case inspect.DictType():
            return [{examples(kind.key_type, numbers)[0]: examples(kind.value_type, numbers)[0]}]
        case inspect.EnumType():
            return list(kind.cls)
    number = next(numbers)
    if (most := getattr(kind, "le", None)) and number >= most:
        number %= int(most)
    plain = {"Int": number, "Float": number + 0.5, "Str": f"s{number}", "Bytes": b"b%d" % number}
    return [(plain | {"Bool": number % 2 == 0, "None": None})[type(kind).__name__.removesuffix("Type")]]


def named(value):
    """With the name of each field and of each member of an enum, neither of which is on the wire."""
    if isinstance(value, msgspec.Struct):
        return {AS_RELEASED.get(name, name): named(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, list | tuple):
        return list(map(named, value))
    return repr(value)


def begins_with(today, released):
    """Whether they are equal, but for fields that have been added to the ends of messages."""
    if type(today) is dict is type(released):
        pairs = zip(today.items(), released.items(), strict=False)
        return len(today) >= len(released) and all(
            name == old_name and begins_with(value, old) for (name, value), (old_name, old) in pairs
        )
    if type(today) is list is type(released):
        return len(today) >= len(released) and all(map(begins_with, today, released))
    return type(today) is type(released) and today == released


def record():
    messages = examples(inspect.type_info(MESSAGES), itertools.count(1))
    return [{"bytes": msgpack.encode(message).hex(), "means": named(message)} for message in messages]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_bytes_mean_the_same_and_are_sent_the_same(release):
    tags = set()
    for saved in json.loads(release.read_text()):
        released = bytes.fromhex(saved["bytes"])
        if saved["means"].get("activity") == "None":
            continue  # a Status that no release sends
        message = msgpack.decode(released, type=MESSAGES)
        assert begins_with(named(message), saved["means"]), message
        assert begins_with(msgpack.decode(msgpack.encode(message)), msgpack.decode(released)), message
        tags.add(type(message))
    assert tags == set(typing.get_args(MESSAGES)), "a new type of message needs a new version of the wire"


def test_the_newest_record_has_every_field_of_today():
    assert json.loads(RELEASES[-1].read_text()) == record()


if __name__ == "__main__":
    print("[\n" + ",\n".join(map(json.dumps, record())) + "\n]")
