"""The version, on the lowest floor so that every other may read it. The build takes it from here."""

VERSION = "0.2.0"
