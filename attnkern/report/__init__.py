"""Pages and tables, made from a run's stored files alone."""

from attnkern.report._rebuild import report

__all__ = ["report"]
