"""Warnings for arguments that are likely to lose or repeat data. `receiver/rules.py` has the errors."""

from collections.abc import Iterator

from stoker.options import Options
from stoker_protocol.messages import Kind, SourceInfo


def cautions(options: Options, info: SourceInfo) -> Iterator[str]:
    if options.unsharded.warning and not options.sampled and info.kind is not Kind.CALLBACK:
        yield options.unsharded.warning
