"""Plain text needs none of the libraries that tables, compression and filters do."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import io
import sys
from pathlib import Path

for name in ("babel", "rapidfuzz", "pyarrow"):
    sys.modules[name] = None

from attnkern.cli import main
from attnkern.corpus.pairs import open_pairs
from tests.cli.commands import PAIRS, TEACHER, arguments, results
from tests.probing.translators import save_marian

for code, lines in zip(("en", "de"), zip(*PAIRS)):
    Path(f"text.{code}").write_text("\\n".join(lines), encoding="utf-8")
with open_pairs(["One."], ["Eins."], languages=("en", "de")) as pairs:
    assert list(pairs) == [(1, "One.", "Eins.")]
sys.stdin = io.TextIOWrapper(io.BytesIO(b"Yes, please\\nNo, thanks\\n"))
with open_pairs("-", languages=("eng_Latn", "de")) as pairs:
    assert [pair.source for pair in pairs] == ["Yes, please", "No, thanks"]
marian = str(save_marian(Path()))
for command in ("probe", "attribute", "train"):
    assert main(arguments(command, command, "text.en", "text.de", marian)) == 0
    assert results(command, command)

Path("pairs.tsv").write_text("English\\tGerman\\nOne.\\tEins.\\n")
assert main(arguments("attribute", "table", "pairs.tsv", None, TEACHER)) == 1
for start in (b"PAR1\\x15", b"(\\xb5/\\xfd"):
    Path("packed").write_bytes(start)
    assert main(arguments("attribute", "table", "packed", None, TEACHER)) == 1
assert main([*arguments("attribute", "near", "text.en", "text.de", TEACHER), "--max-distance", "0.5"]) == 1
"""


@pytest.mark.slow
def test_the_studies_run_on_plain_text_and_the_rest_names_its_library(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n{SCRIPT}"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Run: pip install babel" in done.stderr
    assert "Parquet needs the pyarrow package" in done.stderr
    assert "zstd needs the pyarrow package" in done.stderr
    assert "--max-distance needs the rapidfuzz package" in done.stderr
