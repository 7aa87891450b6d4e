"""Overlays, plots, tables and the report. They are handed arrays, never models."""
