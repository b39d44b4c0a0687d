"""Measurements against the targets and the peers. docs/benchmarks.md has the method."""
