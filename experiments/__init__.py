"""Experiments and benchmarks, which are not installed. Only the benchmarks use more than the public API."""
