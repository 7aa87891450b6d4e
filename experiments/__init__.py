"""Studies, one for each question. Run one from the repository's root: `python -m experiments.NAME`."""
