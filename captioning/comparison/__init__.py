"""Training several models for a comparison, pooling their scores, and writing the report."""
