"""Studies, one for each question. Run one from the root: `python -m experiments.NAME`."""
