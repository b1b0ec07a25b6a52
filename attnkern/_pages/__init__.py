"""What the reports and the viewer share: the frame of a page, its heat map and its token strip."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jinja2

_SHARED = Path(__file__).with_name("templates")


@functools.cache
def _environment(folder: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, _SHARED]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def fill(template: Path, **values: object) -> Iterator[str]:
    """The page in pieces, so that a long one is never held whole. Every value is escaped."""
    return _environment(template.parent).get_template(template.name).generate(values)
