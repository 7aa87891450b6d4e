"""Studies and benchmarks. Run one from the repository's root: `python -m experiments.NAME`."""
