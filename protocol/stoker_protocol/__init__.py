"""What the trainer's side and the worker's side share, so any process may run it. Private: use `stoker`.

It imports neither `stoker` nor `stoker_worker`. The modules at this level are the kinds of source, the
forms of a batch, and small helpers. Many of their names travel in pickles, so they do not move.
"""
