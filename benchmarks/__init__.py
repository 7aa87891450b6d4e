"""Speed and memory. Run one from the repository's root: `python -m benchmarks.NAME`."""

from captioning.system.process import shorten_spinning

shorten_spinning()  # as the command does; the scripts import torch before their first line runs
