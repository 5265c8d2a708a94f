"""Names of GPUs, and the error for one that is not there."""

import os
import re
from typing import Any

from stoker_protocol.arguments import show
from stoker_protocol.errors import DeviceError


def parse(device: Any) -> tuple[str, int | None] | None:
    """The kind and number in "cuda:1", "cpu" or 1."""
    if type(device) is int and device >= 0:
        return "cuda", device
    found = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", device) if isinstance(device, str) else None
    return (found[1].replace("gpu", "cuda"), None if found[2] is None else int(found[2])) if found else None


def require(device: Any, index: int | None, count: int, library: str, why_none: str = "") -> None:
    if count > (index or 0):
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hints = [why_none] if why_none and not count else []
    hints += [] if visible is None else [f"CUDA_VISIBLE_DEVICES is {show(visible)}"]
    sees = f"only {count}" if count else "none"
    raise DeviceError(
        f"device={show(device)} asks for a CUDA GPU that is not there: {library} sees {sees}"
        f"{''.join(f' ({hint})' for hint in hints)}. To stay on the host, leave device out"
        + (' and use to="numpy"' if library == "CuPy" else "")
    )
