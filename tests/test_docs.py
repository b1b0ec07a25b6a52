"""The manual's code runs, and its commands parse. `make docs` checks its links."""

import argparse
import importlib
import re
import subprocess
from pathlib import Path

import matplotlib
import pytest

from attnkern.cli import main

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
# Other tests run these pages, and go on to check what they made.
RUN_ELSEWHERE = {
    "docs/attribution.md": "tests/attribution/test_docs.py",
    "docs/own-models.md": "tests/probing/test_translator.py",
    "docs/probe.md": "tests/probing/test_pretrained.py",
    "docs/reports.md": "tests/student/test_docs.py",
    "docs/student.md": "tests/student/test_docs.py",
}
TUTORIAL = "docs/tutorial.md"
NUMBER = re.compile(r"[-+]?\d+(?:\.\d\d\b|(?=%))")


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_examples(page):
    """Runs the Python blocks of a page as one script, and returns the names that it defines."""
    assert blocks(page, "python")
    names = {}
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), names)
    return names


def commands(page):
    """What follows `attnkern` in each command of a page's shell blocks, also after `torchrun -m` or a pipe."""
    script = re.sub(r" *\\\n *", " ", "".join(blocks(page, "sh")))
    return re.findall(r"(?:^|\| |&& |-m |-m -- )attnkern (.*?)(?= +[#|>&]|$)", script, re.MULTILINE)


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.pretrained] if re.search("gpt2|t5-small|SmolLM", code) else [])
        for page in PAGES
        if (code := "".join(blocks(page, "python"))) and page not in (TUTORIAL, *RUN_ELSEWHERE)
    ],
)
def test_examples_run(page, in_empty_folder):
    run_examples(page)


def test_no_code_escapes_the_tests():
    for page, test in RUN_ELSEWHERE.items():
        assert f'run_examples("{page}")' in (ROOT / test).read_text(encoding="utf-8")
    for page in PAGES:
        fences = re.findall(r"^ *```.*", (ROOT / page).read_text(encoding="utf-8"), re.MULTILINE)
        assert set(fences[::2]) <= {"```python", "```sh", "```text", "```toml", "```json"}, page


@pytest.mark.parametrize("arguments", [x for page in PAGES for x in commands(page)])
def test_commands_parse(arguments, monkeypatch):
    expanded = subprocess.run(["bash", "-c", f"printf '%s\\n' {arguments}"], capture_output=True, text=True, check=True)
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, argv):
        parse(parser, argv)  # exits with 2 if it refuses them
        parser.exit(0)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(expanded.stdout.splitlines())


@pytest.mark.pretrained
def test_the_notebook_prints_what_the_tutorial_shows(in_empty_folder, capsys):
    import nbformat

    from tools import notebook

    saved = nbformat.read(notebook.NOTEBOOK, as_version=4)
    assert saved == notebook.from_page(), "run python -m tools.notebook"
    names = {}
    for cell in saved.cells:
        if cell.cell_type == "code":
            exec(cell.source, names)

    printed, shown = capsys.readouterr().out, "".join(blocks(TUTORIAL, "text"))
    assert NUMBER.sub("", printed) == NUMBER.sub("", shown)
    for ours, theirs in zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True):
        # Another processor may round the last digit the other way.
        assert abs(int(ours.replace(".", "")) - int(theirs.replace(".", ""))) <= 1
    assert {path.name for path in Path().iterdir()} == {"attention.html", "tutorial-heads.png", "tutorial-patching.png"}


def test_the_reference_has_every_public_name():
    pages = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/reference/*.md"))
    modules = ("", ".attribution", ".hf", ".nn", ".probing", ".report", ".student", ".viewing")
    public = {f"attnkern{x}.{name}" for x in modules for name in importlib.import_module(f"attnkern{x}").__all__}
    assert public - set(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == {"attnkern.nn"}


def test_the_readme_links_to_files_that_exist():
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert [target for target in targets if not (ROOT / target).exists()] == []
