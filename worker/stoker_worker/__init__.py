"""The worker: a server that runs no user code, a template for each job, and its executors. Private."""
