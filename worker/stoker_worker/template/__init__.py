"""The template process: sets a job up once, and forks executors. It may import `executor` and `process`."""
