"""Libraries that only some inputs need, so that everything else works on a machine without them."""

import importlib
from typing import Any

from attnkern._core.errors import InputError


def require(module: str, purpose: str) -> Any:
    """Import `module`. If it is missing, say that `purpose` needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(f"{purpose} needs the {package} package. Run: pip install {package}") from error
