"""In the receiver: plans a pipeline's batches from the counts of its windows. Pure state machines, with no I/O.

It may import `scheduling` and `messages`.
"""
