"""What the user may set, and the settings that a run resolves from it."""
