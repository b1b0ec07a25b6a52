"""Pages, tables and figures, made from a run's stored files alone."""

from attnkern.report._rebuild import report

__all__ = ["report"]
