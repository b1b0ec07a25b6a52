"""Fills the templates, which escape every value that they are given."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jinja2

TEMPLATES = Path(__file__).with_name("templates")


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **values: object) -> Iterator[str]:
    """The page in pieces, so that a long one is never held whole."""
    return _environment().get_template(template).generate(values)
