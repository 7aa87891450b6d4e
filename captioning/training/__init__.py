"""Objectives, the training loop, and the steps of a run around it."""
