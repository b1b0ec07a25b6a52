"""From a text to flags and labels for its tokens."""

from attnkern._tokens._pieces import token_pieces
from attnkern._tokens._spans import span_labels
from attnkern._tokens._substrings import token_flags, token_labels

__all__ = ["span_labels", "token_flags", "token_labels", "token_pieces"]
