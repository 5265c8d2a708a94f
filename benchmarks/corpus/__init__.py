"""The files that the benchmarks of pipelines read, and the work that they do on each record."""
