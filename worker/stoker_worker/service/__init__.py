"""The `stoker worker` process: listeners, warm jobs and metrics around the server.

It may import `server` and `process`. Only `preload_script`, a process of its own, imports `executor`.
"""
