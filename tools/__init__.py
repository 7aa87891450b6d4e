"""What builds the docs' pictures and the demo models: `python -m tools.NAME`."""
