"""The language codes that an LSTM is trained under."""

from pathlib import Path

from attnkern._runs.runs import MANIFEST, read_manifest
from attnkern.corpus.language_codes import first_subtag, language_of


def moses_codes(source: str, target: str, resumed: Path | None) -> tuple[str, str]:
    """Two letters where there are such, since Moses knows no others.

    A run that was stored under `spa` or the like keeps that code, because its tokens depend on it.
    """
    stored = []
    if resumed is not None and (resumed / MANIFEST).exists():
        stored = read_manifest(resumed)["settings"].get("languages", [])
    first, second = (code if code in stored else language_of(code) for code in map(first_subtag, (source, target)))
    return first, second
