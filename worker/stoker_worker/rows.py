"""The fast path: samples that match a layout go straight into their rows of the slot.

A tiny sample costs less than a walk over its structure in Python does. So the loop is compiled from C or,
where Stoker was installed without a compiler, generated for each layout.
"""

try:
    from stoker_worker.compiled_rows import CompiledWriter as RowWriter
except ImportError:
    from stoker_worker.generated_rows import GeneratedWriter as RowWriter  # type: ignore[assignment]

__all__ = ["RowWriter"]
