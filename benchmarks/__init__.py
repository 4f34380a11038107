"""Benchmarks beside other libraries. Run them from the repository root with `python -m`."""
