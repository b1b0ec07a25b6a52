"""The implementations behind `attnkern.functional`. Nothing here is public."""

__all__: list[str] = []
