"""In the receiver: which tasks make each batch, and in what order. It does no I/O.

It may import `receiver.messages`. The trainer calls `plans`, `rank_split` and `source_rules` too.
"""
