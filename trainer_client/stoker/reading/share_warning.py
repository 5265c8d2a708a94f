"""Tells a loader with `share=True` if, as it is set up, it can share with nobody."""

import logging
import weakref

from stoker.logs import log
from stoker.reading.options import Options
from stoker.reading.reader import Reader

_embedded: "weakref.WeakKeyDictionary[Reader, bool]" = weakref.WeakKeyDictionary()  # whether it was iterated


def join(reader: Reader) -> None:
    if reader.options.share and not reader.options.cluster:
        _embedded[reader] = False


def warn_if_alone(reader: Reader) -> None:
    """It looks at the first `iter()`, by when a sweep has built its loaders."""
    if _embedded.get(reader, True):
        return
    _embedded[reader] = True
    if reason := _why_alone(reader.options):
        log(logging.WARNING, reader.options.name, f"share=True has no effect, since {reason}")


def _why_alone(options: Options) -> str | None:
    if options.inline:
        return "workers=0 runs each loader's samples by themselves"
    if options.start == "fork" and options.key is None:
        return 'under start="fork" each loader has a job of its own. Give them one key'
    if sum(not reader.closed for reader in list(_embedded)) < 2:
        return 'no other loader of this process has it. To share between processes, give each cluster="node"'
    return None
