"""The page of `captioning explore`."""
