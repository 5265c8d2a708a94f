"""Batch bytes over UCX. Only `library.load` imports UCX itself."""
