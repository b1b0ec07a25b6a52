"""Tables and pages, made from a run's stored files alone. Nothing here is public."""

__all__: list[str] = []
