"""The GPU's tests and benchmarks, packed for a machine with no network. README.md says how to use it."""
