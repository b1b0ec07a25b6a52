"""Models that version 0.1.0 pickled look for this name here."""

from attnkern._patching.scopes import ModuleScopes as _Blocks  # noqa: F401
