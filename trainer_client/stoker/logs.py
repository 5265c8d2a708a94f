"""The `stoker` logger. Users' text goes in as arguments, quoted, so that it cannot forge a line."""

import logging

from stoker_protocol.arguments import show

logger = logging.getLogger("stoker")


def log(level: int, name: str, text: str) -> None:
    logger.log(level, "loader %s: %s", show(name), printable(text))


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
