"""Write kinds.h from the table of kinds, so that the native kernels need no list of their own."""

import runpy
from pathlib import Path

_TABLE = Path(__file__).resolve().parents[1] / "attnkern" / "_core" / "kinds.py"


def write(folder: str | Path) -> str:
    """Returns the compiler's flag that finds it."""
    names = runpy.run_path(str(_TABLE))["KINDS"]
    Path(folder, "kinds.h").write_text(
        "#pragma once\n"
        "namespace attnkern {\n"
        f"enum class Kind : int {{ {', '.join(names)} }};\n"
        f"constexpr unsigned kKinds = {len(names)};\n"
        "}\n"
    )
    return f"-I{folder}"
