"""A pipeline's steps, as descriptions and as code. They run in executors, or where a pipeline is iterated.

It may import `files`, `determinism` and `messages`, and the forms of a sample.
"""
