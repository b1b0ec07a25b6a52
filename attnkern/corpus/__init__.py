"""Reading users' text, for every command. Nothing here is public."""

__all__: list[str] = []
