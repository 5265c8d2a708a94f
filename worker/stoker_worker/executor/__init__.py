"""The executor process: runs the user's callbacks, and writes their batches into the ring.

With `workers=0` the trainer runs it too. It may import `process`.
"""
