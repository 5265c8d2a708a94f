"""Stoker beside every peer, each tuned, and the ceiling. Run `python -m benchmarks.race --help`."""
