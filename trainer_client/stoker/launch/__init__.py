"""In the trainer: starts the receiver, and takes the snapshot of a job.

It may import `receiver`, and from the worker what a fork of the trainer runs.
"""
