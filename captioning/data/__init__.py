"""From annotation files to batches: every format becomes one `Dataset`."""
