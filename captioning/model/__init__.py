"""The frozen encoders, the two decoders, and their three callers: forcing, sampling and search."""
