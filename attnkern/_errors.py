"""The failures that a user can mend."""

from collections.abc import Sequence


class InputError(ValueError):
    """A bad file, model or setting. The message names the cause and the remedy, and needs no traceback."""


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise InputError(f"--{name.replace('_', '-')} must be a whole number, at least 1, not {count!r}.")


def check_choices(**options: tuple[object, Sequence[str]]) -> None:
    for name, (given, known) in options.items():
        if given not in known:
            raise InputError(f"--{name.replace('_', '-')} must be one of {', '.join(known)}, not {given!r}.")
