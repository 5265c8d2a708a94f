"""Linux: the event loop, channels, signals, limits and launchers.

It may import `inspection`, `arguments` and `limits`.
"""
