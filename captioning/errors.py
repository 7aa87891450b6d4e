"""The one error that users are meant to see."""


class CaptioningError(Exception):
    """Something the user can put right. The message names the file, the cause and the remedy."""
