"""Benchmarks, run by `make bench`. Everything is on loopback, and bounded in count and time."""
