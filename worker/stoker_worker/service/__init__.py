"""`stoker worker`: the server behind listeners, with jobs that stay warm for many trainers."""
