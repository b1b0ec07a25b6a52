"""From what `record` found to one page that shows it."""

from attnkern._viewer._page import MAX_MEGABYTES, ViewerPage, check_output, write_page
from attnkern._viewer._sites import Recording, map_groups

__all__ = ["MAX_MEGABYTES", "Recording", "ViewerPage", "check_output", "map_groups", "write_page"]
