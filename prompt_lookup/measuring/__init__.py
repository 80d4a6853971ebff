"""Checks and timings of a model on this machine, for `--report` and for bench.py."""
