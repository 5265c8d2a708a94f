"""In the trainer: the workings of a Loader, from its arguments to the batch that `next()` returns.

It may import `cluster`, `reporting`, `outputs`, `launch` and `receiver`, and for `workers=0` the
worker's `executor` and `process`.
"""
