"""The files that a report writes beside its page: tables/ and figures/. The page holds a copy of each."""

import base64
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from attnkern._runs.checksums import digest
from attnkern._runs.runs import write_bytes
from attnkern.report import _figures
from attnkern.report._latex import to_latex
from attnkern.report._tables import Sheet, to_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Drawing = Callable[[], "Figure | None"]  # None if the run has nothing to draw

_TYPES = {".csv": "text/csv", ".tex": "text/x-tex", ".pdf": "application/pdf", ".svg": "image/svg+xml"}


def table_files(name: str) -> list[str]:
    return [f"tables/{name}.csv", f"tables/{name}.tex", f"tables/{name}_without_paper.tex"]


def figure_files(name: str) -> list[str]:
    return [f"figures/{name}.{suffix}" for suffix in _figures.FORMATS]


def file_names(tables: Iterable[str], figures: Iterable[str]) -> list[str]:
    """All that a report with these tables and figures may write, beside its page."""
    return [path for paths in (*map(table_files, tables), *map(figure_files, figures)) for path in paths]


def data_address(name: str, content: bytes) -> str:
    return f"data:{_TYPES[Path(name).suffix]};base64,{base64.b64encode(content).decode()}"


def about(subject: str, settings: object, sheet: Sheet) -> Sheet:
    """The sheet, with the model and the run named in each of its tables. `settings` is what decides the run."""
    run = digest(settings)[:6]
    tables, without_paper = ([dataclasses.replace(x, subject=subject, run=run) for x in part] for part in sheet[1:])
    return Sheet(sheet.records, tables, without_paper)


class Exports:
    def __init__(self, sheets: Mapping[str, Sheet], drawings: Mapping[str, Drawing]) -> None:
        self._files: dict[str, bytes | None] = dict.fromkeys(file_names(sheets, drawings))
        for name, sheet in sheets.items():
            if sheet.records:
                texts = [to_csv(list(sheet.records[0]), sheet.records), to_latex(name, sheet.tables)]
                texts += [to_latex(f"{name}-without-paper", sheet.without_paper)] if sheet.without_paper else []
                encoded = (text.encode(errors="backslashreplace") for text in texts)
                self._files.update(zip(table_files(name), encoded, strict=False))
        for name, drawing in drawings.items():
            self._files.update(zip(figure_files(name), _figures.render(drawing), strict=False))

    def write(self, folder: Path) -> None:
        """A table or a figure with nothing in it has no files, and loses those that an earlier report left."""
        for name, content in self._files.items():
            if content is None:
                (folder / name).unlink(missing_ok=True)
            else:
                (folder / name).parent.mkdir(exist_ok=True)
                write_bytes(folder / name, content)

    def links(self, table: str = "", figure: str = "") -> list[tuple[str, str]]:
        """The name and the data address of each file of a table and of a figure."""
        wanted = [name for name in (*table_files(table), *figure_files(figure)) if self._files.get(name)]
        return [(Path(name).name, self.address(name)) for name in wanted]

    def address(self, name: str) -> str:
        content = self._files.get(name)
        return data_address(name, content) if content else ""
