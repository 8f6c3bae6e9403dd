"""Benchmarks on real servers: `python -m benchmarks --help`."""
