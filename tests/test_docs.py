import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_examples(page):
    """Runs the Python blocks of a page as one script, and returns the names that it defines."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    names = {}
    exec(compile("\n".join(blocks), page, "exec"), names)
    return names


@pytest.mark.parametrize(
    "page",
    [
        "docs/api.md",
        *(
            pytest.param(page, marks=pytest.mark.pretrained)
            for page in ("README.md", "docs/models.md", "docs/viewer.md", "docs/tokens.md")
        ),
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
