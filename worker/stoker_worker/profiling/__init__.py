"""The profiler's part that runs beside the user's code. It writes events to a logbook, and judges nothing.

It may import `executor` and `process`.
"""
