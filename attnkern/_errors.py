"""The failures that a user can mend."""


class InputError(ValueError):
    """A bad file, model or setting. The message names the cause and the remedy, and needs no traceback."""


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise InputError(f"--{name.replace('_', '-')} must be a whole number, at least 1, not {count!r}.")
