"""Devices, ranks, files, progress and errors. Nothing here knows about captioning."""
