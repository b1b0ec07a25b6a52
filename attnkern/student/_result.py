"""Reading back what a student's run came to."""

import json
from pathlib import Path

from attnkern._errors import InputError
from attnkern._runs import FORMAT_VERSION, Json

SUMMARY = "summary.json"


def read_summary(folder: Path) -> Json:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if summary["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer attnkern. Upgrade to read it.")
        if summary["command"] == "train" and "test" in summary:
            return summary
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
        pass
    raise InputError(f"{folder} holds no finished student. Run its `attnkern train` command first.")
