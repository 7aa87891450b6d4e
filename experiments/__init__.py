"""Scripts that each answer one question. Run one from the root: `python -m experiments.NAME`."""
