"""The failures that a user can mend."""


class InputError(ValueError):
    """A bad file, model or setting. The message names the cause and the remedy, and needs no traceback."""
