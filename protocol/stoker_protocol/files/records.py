"""Reads the records of a window that a `BlockReader` wrote, perhaps in another process."""

from stoker_protocol.files import window_form
from stoker_protocol.files.description import Files
from stoker_protocol.files.formats import format_named
from stoker_protocol.files.window_form import Records
from stoker_protocol.messages.windows import Block

__all__ = ["Records", "records_of"]


def records_of(memory: memoryview, files: Files, block: Block) -> Records:
    """The result refers to `memory`, and the records that it gives do not."""
    return format_named(block.file.format, block.file.path).records(*window_form.read(memory), files, block)
