"""A pipeline's steps: how they are described, and how they run. In executors, and in a trainer that iterates one.

It may import `files`, `determinism` and `messages`, and the forms of a sample.
"""
