"""Lists a pipeline's files, cuts their blocks into windows, and reads a window's records.

Other folders use `description`, `listing`, `blocks` and `records`, and `connections.disconnect`. None of
those imports pyarrow or fsspec before a file needs it.

It may import `messages`, `arguments`, `arrays`, `limits` and `plain_types`.
"""
