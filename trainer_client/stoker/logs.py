"""The `stoker` logger. Users' text goes in as arguments, quoted, so that it cannot forge a line."""

import logging

from stoker_protocol.arguments import show
from stoker_protocol.printable import printable

logger = logging.getLogger("stoker")


def log(level: int, name: str, text: str) -> None:
    logger.log(level, "loader %s: %s", show(name), printable(text))
