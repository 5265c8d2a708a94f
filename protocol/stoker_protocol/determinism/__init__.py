"""The shuffle, the seeds and the names that decide a batch's bytes. All of it is frozen.

It may import `messages`, `inspection` and the forms of a batch.
"""
