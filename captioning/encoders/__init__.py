"""Frozen networks that turn a photograph into a grid of annotation vectors."""
