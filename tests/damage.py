"""Ways in which stored files go wrong, and a check that a refusal leaves them alone."""

import contextlib
import json

import pytest

from attnkern._core.errors import InputError


def zero_block(path, at=0.5, size=4096):
    """As a crash or a bad disk leaves it. `at` is a share of a safetensors file's data, so the header stays whole."""
    content = bytearray(path.read_bytes())
    data = 8 + int.from_bytes(content[:8], "little")
    start = data + int(at * (len(content) - data - size)) // 4 * 4
    assert start >= data
    assert any(content[start : start + size])
    content[start : start + size] = bytes(size)
    path.write_bytes(content)


def edit_json(path, *removed, **changed):
    content = json.loads(path.read_bytes())
    path.write_text(json.dumps({name: x for name, x in content.items() if name not in removed} | changed))


def as_released(folder):
    """Take from a manifest what attnkern 0.1.0 did not record."""
    edit_json(folder / "run.json", "extra_settings", "checksums")


@contextlib.contextmanager
def refused(folder, message):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}

    before = files()
    with pytest.raises(InputError, match=message):
        yield
    assert files() == before
