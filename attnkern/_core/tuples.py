"""Named tuples in code that torch.compile may trace."""

from typing import Any, NamedTuple, TypeVar

T = TypeVar("T", bound=NamedTuple)


def replaced(record: T, **changes: Any) -> T:
    """`record._replace(**changes)`, whose own result torch 2.11 cannot carry out of a graph."""
    return type(record)(*record._replace(**changes))  # type: ignore[call-overload]
