"""Warns of modules' variables that a script has set, and that a fresh import therefore lacks."""

import logging

from stoker_protocol.messages import Notice


def drift(trainers: dict[str, str], workers: dict[str, str]) -> Notice | None:
    """Both are results of `imported.variables`."""
    names = [name for name, value in workers.items() if trainers.get(name, value) != value]
    if not names:
        return None
    advice = "Modules are imported as they are on disk: keep what is set at run time in the source"
    return Notice(logging.WARNING, f"{', '.join(names[:10])} differs from the trainer's. {advice}")
