"""Decoding a split, and what is measured on it: scores, grounding, movement and intervals."""
