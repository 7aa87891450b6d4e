"""Caption scores, grounding, and the statistics that compare runs."""
