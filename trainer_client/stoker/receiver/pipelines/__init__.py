"""In the receiver: plans a pipeline's batches from the counts of its windows. It does no I/O.

It may import `scheduling` and `messages`.
"""
