"""Warns of modules' variables that a script has set, and that a fresh import therefore lacks."""

import logging

from stoker_protocol.messages.tasks import Notice

PARTIAL = "~"  # begins the digest of an attribute that was too large to be looked at in full


def drift(trainers: dict[str, str], workers: dict[str, str]) -> Notice | None:
    """Both are results of `imports.variables`."""
    names = [name for name, value in workers.items() if trainers.get(name, value) != value]
    if not names:
        return None
    advice = "Modules are imported as they are on disk: keep what is set at run time in the source"
    return Notice(logging.WARNING, f"{', '.join(names[:10])} differs from the trainer's. {advice}")


def differing(old: dict[str, str], new: dict[str, str]) -> str:
    """Words for where two jobs differ, from the digests of their attributes."""
    paths = [path for path in old | new if old.get(path) != new.get(path)] if old and new else []
    unsure = [path for path, digest in new.items() if digest.startswith(PARTIAL)]
    named = paths or unsure
    return (
        f", {'at' if paths else 'perhaps at'} {', '.join(named[:5])}{', ...' * (len(named) > 5)}"
        if named
        else ""
    )
