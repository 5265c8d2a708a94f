"""The server: it queues tasks and supervises each job's processes, in `stoker worker` or in the receiver.

It runs no user code. It may import `process`, and no NumPy.
"""
