"""The failures that a user can mend."""

import errno
import os
from collections.abc import Iterator, Sequence

from attnkern._core.limits import LIMITS


class InputError(ValueError):
    """A bad file, model or setting. The message names the cause and the remedy, and needs no traceback.

    It names a setting by its keyword, in backticks. The command line shows such a keyword as its flag.
    """


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise InputError(f"`{name}` must be a whole number, at least 1, not {count!r}.")
        if count is not None and count > LIMITS.get(name, count):
            raise InputError(f"`{name}` may be at most {LIMITS[name]:,}, not {count:,}.")


def check_choices(**options: tuple[object, Sequence[str]]) -> None:
    for name, (given, known) in options.items():
        if given not in known:
            raise InputError(f"`{name}` must be one of {', '.join(known)}, not {given!r}.")


def check_format(found: int, known: int, where: object) -> None:
    """Refuse something stored in a later format than `known`. Raises `TypeError` if `found` is no number."""
    if found > known:
        raise InputError(f"{where} was written by a newer attnkern, in format {found}. To use it, upgrade attnkern.")


def first_line(error: BaseException) -> str:
    """What a library's error says, as one sentence for a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU torch reports this as a plain RuntimeError, and other libraries wrap it in errors of their own."""
    signs = ("out of memory", "allocate memory", "bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED")
    return any(isinstance(link, MemoryError) or any(sign in str(link) for sign in signs) for link in _chain(error))


def is_disk_full(error: BaseException) -> bool:
    """safetensors and Arrow pass on only the system's words."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return any(os.strerror(code) in str(link) for link in _chain(error) for code in codes)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
