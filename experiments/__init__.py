"""Scripts that each answer one question. Run one from the root: `python -m experiments.NAME`."""

from captioning.system.process import shorten_spinning

shorten_spinning()  # as the command does; the scripts import torch before their first line runs
