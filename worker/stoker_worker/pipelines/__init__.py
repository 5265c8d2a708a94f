"""In an executor: a pipeline's windows, and the items that its batches take from them.

It may import `process`. The steps themselves are in `stoker_protocol.steps`.
"""
