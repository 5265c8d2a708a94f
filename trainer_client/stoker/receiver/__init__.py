"""The receiver process: runs beside the trainer, schedules tasks and puts batches in order.

It imports no NumPy and unpickles nothing, so it starts in a moment and no user code can stall it. Of `stoker`
it imports only itself, and of the worker only the server.
"""
