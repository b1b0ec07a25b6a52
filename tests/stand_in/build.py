"""Compiles device.cpp against the installed torch."""

import hashlib
import os
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")
ROOT = SOURCE.parents[2]


def library():
    """Its path. It is kept under build/ until the source or torch changes."""
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    target, installed = ROOT / "build" / "stand-in" / f"{digest}.so", Path(torch.__file__).parent
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            draft = target.with_suffix(".partial")
            flags = ["-std=c++20", "-shared", "-fPIC", "-isystem", installed / "include", f"-L{installed / 'lib'}"]
            command = [os.environ.get("CXX", "c++"), *flags, SOURCE, "-ltorch_cpu", "-lc10", "-o", draft]
            subprocess.run(command, check=True)
            draft.replace(target)
    return target
