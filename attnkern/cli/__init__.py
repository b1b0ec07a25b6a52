"""The command line. It only parses arguments, and imports a command's work when that command runs."""

from attnkern.cli._main import main

__all__ = ["main"]
