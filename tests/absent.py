"""Text libraries that a GPU's machine may lack."""

import sys

LIBRARIES = ("babel", "rapidfuzz", "sacremoses", "xopen")


def hide_libraries(monkeypatch):
    """Importing any of them fails from now on, also if it was imported before."""
    for name in {*LIBRARIES, *sys.modules}:
        if name.partition(".")[0] in LIBRARIES:
            monkeypatch.setitem(sys.modules, name, None)


def python_without_libraries(code):
    """The command for a fresh process that has never had them."""
    return [sys.executable, "-c", f"import sys; sys.modules.update(dict.fromkeys({LIBRARIES})); {code}"]
