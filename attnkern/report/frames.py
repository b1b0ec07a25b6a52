"""pandas, which is optional."""

from typing import Any


def pandas() -> Any:
    try:
        import pandas
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("to_pandas needs pandas: pip install 'attnkern[pandas]'", name="pandas") from error
    return pandas
