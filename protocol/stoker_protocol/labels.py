"""Users' names for loaders and jobs, made fit for a metric's label or a terminal."""

MAX_LENGTH = 64


def label(text: str, length: int = MAX_LENGTH) -> str:
    """Control characters are spelt out, and a long text is cut. A second call changes nothing."""
    shown = "".join(
        each if each.isprintable() else each.encode("unicode_escape").decode() for each in text[: length + 1]
    )
    return shown if len(shown) <= length else f"{shown[: length - 3]}..."
