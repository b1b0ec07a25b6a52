"""The rules of the layout that import-linter does not hold. `make lint` checks that imports point down."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "attnkern"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))}


def imported(tree):
    """The dotted path of everything that a module imports from attnkern, without that first name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = ((start + alias.name).split(".") for alias in node.names)
            yield from (path[1:] for path in paths if path[0] == "attnkern" and path[1:])


def test_no_subpackage_imports_what_another_keeps_private():
    found = [
        f"{file} imports {'.'.join(path)}"
        for file, tree in TREES.items()
        for path in imported(tree)
        if path[0] != file.parts[0] and any(name.startswith("_") for name in path[1:])
    ]
    assert found == []
