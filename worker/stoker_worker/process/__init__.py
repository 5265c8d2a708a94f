"""How a job's template and executors start, stop and keep clear of a fork's traps, and what the server sees.

It imports no other folder of `stoker_worker`.
"""
