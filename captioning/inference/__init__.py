"""From a model file and a photograph to words and attention maps."""
