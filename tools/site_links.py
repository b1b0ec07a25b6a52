"""A MkDocs hook that brings into the site whatever the manual links to outside docs/.

A link such as `../examples/patch_heads.py` works on GitHub as it is. For the site, its target is added under
`repository/`: source code as a highlighted page, a folder as a list of its files, and anything else as a copy.
A target that does not exist is left out, so MkDocs reports the link as broken.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
OUTSIDE = "repository/"
LANGUAGES = {".py": "python", ".toml": "toml", ".yml": "yaml", ".h": "cpp", ".cpp": "cpp", ".cu": "cuda", "": "sh"}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = list(files.documentation_pages())
    while pages:
        page = pages.pop()
        for link in LINK.findall(page.content_string):
            path = _target(page, link)
            if path.startswith("docs/") or not (ROOT / path).exists() or _address(path) in files.src_uris:
                continue
            files.append(added := File.generated(config, _address(path), content=_content(ROOT / path)))
            if path.endswith(".md") or (ROOT / path).is_dir():
                pages.append(added)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    folder = posixpath.dirname(page.file.src_uri)
    return LINK.sub(lambda link: posixpath.relpath(_address(_target(page.file, link[0])), folder or "."), markdown)


def _target(page: File, link: str) -> str:
    """What a page's link names, as a path from the repository's root."""
    path = page.src_uri.removeprefix(OUTSIDE) if page.src_uri.startswith(OUTSIDE) else f"docs/{page.src_uri}"
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link))


def _address(path: str) -> str:
    """Where the site keeps a path of the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    if (ROOT / path).is_dir():
        return f"{OUTSIDE}{path}/index.md"
    return OUTSIDE + path + (".md" if Path(path).suffix in LANGUAGES else "")


def _content(path: Path) -> str | bytes:
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        names = sorted(file.name for file in path.iterdir() if file.is_file())
        return title + "".join(f"- [`{name}`]({name})\n" for name in names)
    if path.suffix in LANGUAGES:
        return f"{title}````{LANGUAGES[path.suffix]}\n{path.read_text(encoding='utf-8')}````\n"
    return path.read_bytes()
