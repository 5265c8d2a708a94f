"""The receiver: one process beside the trainer, which schedules tasks and puts batches in order.

It imports no NumPy and unpickles nothing, so it starts in a moment and no user code can stall it.
"""
