"""Write docs/tutorial.ipynb from docs/tutorial.md, which is the source of both."""

import re
from pathlib import Path

import nbformat

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
NOTEBOOK = PAGE.with_suffix(".ipynb")
# The page shows what each cell prints and draws. A notebook shows that for itself.
RESULTS = re.compile(r"^```text\n.*?^```\n+|^!\[[^\n]*\n+", re.DOTALL | re.MULTILINE)


def from_page() -> nbformat.NotebookNode:
    parts = re.split(r"^```python\n(.*?)^```", RESULTS.sub("", PAGE.read_text("utf-8")), flags=re.DOTALL | re.MULTILINE)
    kinds = (nbformat.v4.new_markdown_cell, nbformat.v4.new_code_cell)
    cells = [kinds[n % 2](text.strip(), id=f"cell-{n}") for n, text in enumerate(parts) if text.strip()]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


if __name__ == "__main__":
    nbformat.write(from_page(), NOTEBOOK)
