"""Users' names for loaders and jobs, made fit for a metric's label or a terminal."""

MAX_LENGTH = 64


def printable(text: str) -> str:
    """With its control characters spelt out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def label(text: str, length: int = MAX_LENGTH) -> str:
    """Printable, and cut if it is long. A second call changes nothing."""
    shown = printable(text[: length + 1])
    return shown if len(shown) <= length else f"{shown[: length - 3]}..."
