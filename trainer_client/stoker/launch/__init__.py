"""In the trainer: starts the receiver, and takes the snapshot of a job.

It may import `receiver.messages`, and from the worker what a snapshot runs.
"""
