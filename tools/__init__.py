"""Scripts that install the project, and that build the docs' pictures and the demo models."""
