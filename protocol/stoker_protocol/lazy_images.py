"""Pickles a Pillow image that has not been decoded yet as its file's bytes, so that the copy is lazy too."""

import contextlib
import io
import sys
from typing import Any


def reduce(value: Any) -> Any:
    """For a pickler's `reducer_override`. Pillow's own pickle has the pixels."""
    files = sys.modules.get("PIL.ImageFile")
    if files and isinstance(value, files.ImageFile) and value.tile and getattr(value, "fp", None):
        with contextlib.suppress(Exception):
            position = value.fp.tell()
            value.fp.seek(0)
            content = value.fp.read()
            value.fp.seek(position)
            arguments = content, value.filename, value.info
            if _outline(reopened(*arguments)) == _outline(value):  # or it is at another frame, or a draft
                return reopened, arguments
    return NotImplemented


def reopened(content: bytes, filename: Any, info: dict[Any, Any]) -> Any:
    from PIL import Image

    image = Image.open(io.BytesIO(content))
    image.filename, image.info = filename, info
    return image


def _outline(image: Any) -> tuple[Any, ...]:
    return type(image), image.size, image.mode, image.tell(), image.tile, image.decoderconfig
