"""The version, on the lowest floor so that every other may read it. pyproject.toml states it too."""

VERSION = "0.1.0"
