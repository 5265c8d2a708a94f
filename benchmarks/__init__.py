"""Stoker beside torch's DataLoader and the machine's ceiling. Run `python -m benchmarks --help`."""
