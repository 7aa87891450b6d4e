"""The frozen encoder, the decoder, and the two ways to run it."""
