"""`Stack` and `Pad`: the built-in collates for samples of everyday types. Their names travel in pickles."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from stoker_protocol import arguments
from stoker_protocol.arguments import show
from stoker_protocol.collate import Mismatch, Padding, collate
from stoker_protocol.packing import Packed, unpack
from stoker_protocol.plain_types import plain


@dataclass(frozen=True)
class Stack:
    """As "stack", but it takes subclasses of arrays and tensors as plain ones, any mapping as a dict, and a
    list of numbers as an array. A tuple is still a nesting."""

    def __call__(self, samples: Sequence[Any]) -> Any:
        return _called(self, samples)


@dataclass(frozen=True)
class Pad:
    """As "pad", for the types that `Stack` takes.

    Args:
        value: What fills the rest: a number, or a mapping from fields' names to numbers. Others get 0.
        side: Where that goes: "right" or "left".
        multiple: The length, which is a sample's first axis, is rounded up to a multiple of this.
        mask: Give `Masked(data, shapes, mask)` in place of `Padded(data, shapes)`.
    """

    value: Any = 0
    side: Literal["right", "left"] = "right"
    multiple: int = 1
    mask: bool = False

    def __post_init__(self) -> None:
        by_field = isinstance(self.value, Mapping)
        if not all(
            isinstance(each, numbers.Number) for each in (self.value.values() if by_field else [self.value])
        ):
            raise TypeError(f"value must be a number, or map fields to numbers, not {show(self.value)}")
        vars(self).update(
            value=dict(self.value) if by_field else self.value,
            side=arguments.choice("side", self.side, ("right", "left")),
            multiple=arguments.integer("multiple", self.multiple, 1),
            mask=arguments.flag("mask", self.mask),
        )

    def __call__(self, samples: Sequence[Any]) -> Any:
        return _called(self, samples)


def name_of(how: Any) -> str | None:
    """Of the built-in collate that it is, or is like. None for a function."""
    cls = type(how)
    return "stack" if cls is Stack else "pad" if cls is Pad else how if isinstance(how, str) else None


def is_lenient(how: Any) -> bool:
    return type(how) is Stack or type(how) is Pad


def apply(how: str | Stack | Pad, samples: Sequence[Any]) -> Any:
    """Like `collate`. Lists of numbers may be left in the samples, but no other type that is not plain."""
    if isinstance(how, str):
        return collate(samples, how)
    if isinstance(how, Stack):
        return collate(samples, "stack", Padding())
    fields = how.value if isinstance(how.value, dict) else {}
    padding = Padding(
        0 if fields == how.value else how.value, fields, how.side == "left", how.multiple, how.mask
    )
    batch = collate(samples, "pad", padding)
    if unknown := [name for name in fields if name not in padding.fields_seen]:
        raise ValueError(f"Pad has a value for the field {show(unknown[0])}, which the samples do not have")
    return batch


def _called(how: Stack | Pad, samples: Sequence[Any]) -> Any:
    """As a function, it gives NumPy arrays."""
    try:
        return unpack(Packed(apply(how, [plain(sample, tensors=True) for sample in samples])).to_bytes())
    except Mismatch as mismatch:
        raise ValueError(f"sample {mismatch.other} of the batch {mismatch.summary('0')}") from None
