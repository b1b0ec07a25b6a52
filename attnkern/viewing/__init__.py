"""Runs a model on a text, and writes a page that shows its attention."""

from attnkern._viewer import ViewerPage
from attnkern.viewing._view import view

__all__ = ["ViewerPage", "view"]
