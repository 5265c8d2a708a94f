"""Whether this installation has the loops that are compiled from C. Without them, Python's stand in."""

import importlib

HOW_TO_COMPILE = "Install Stoker from a wheel, or with a C compiler and Python's headers at hand"
_MODULES = (
    "stoker_worker._rows",
    "stoker_worker._copying",
    "stoker_worker._seeding",
    "stoker_protocol._padding",
    "stoker_protocol._packed_rows",
)


def why_missing() -> str | None:
    """It imports NumPy."""
    try:
        for name in _MODULES:
            importlib.import_module(name)
    except ImportError as error:
        return str(error)
    return None
