"""What the trainer's side and the worker's side share. Private: use `stoker`.

This file imports nothing, so that the receiver and the server start without NumPy.
"""
