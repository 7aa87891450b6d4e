"""The run folder, its name, and the versioned formats of its files."""
