"""Wrote the unfinished probe beside it, after ../make.py, with this folder's release on the path."""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

from attnkern.probing import probe
from attnkern.probing._prober import Prober

LINES = Path("text.en").read_text(encoding="utf-8").splitlines() * 3
OPTIONS = {"target_lang": "de", "max_new_tokens": 3, "batch_size": 1}
run = Prober.run


def stopping(self, window, *rest):
    if window[0].number > 1:
        raise KeyboardInterrupt
    return run(self, window, *rest)


with mock.patch.object(Prober, "run", stopping), contextlib.suppress(KeyboardInterrupt):
    probe("teacher", LINES, out="unfinished_probe", **OPTIONS)
whole = probe("teacher", LINES, out=shutil.copytree("unfinished_probe", "whole"), **OPTIONS)
expected = [{name: record[name] for name in ("line", "token_ids", "preserved")} for record in whole.sentences()]
Path("expected_probe.json").write_text(json.dumps(expected) + "\n")
shutil.rmtree("whole")
