"""From a text to flags and labels for its tokens."""

from attnkern._tokens._substrings import token_flags, token_labels

__all__ = ["token_flags", "token_labels"]
