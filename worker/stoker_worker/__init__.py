"""The worker: a server that runs no user code, a template for each job, and its executors. Private.

It may import `stoker_protocol`, and never `stoker`. The compiled loops here run in executors.
"""
