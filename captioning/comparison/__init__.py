"""Comparing finished runs: the numbers, and the report that shows them."""
