"""What can be checked of an install without making one. tools/check_installs.py makes them."""

import ast
import re
import shutil
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

import attnkern
from tools.check_installs import LOST, CheckError, run, run_on_terminal

ROOT = Path(__file__).parents[1]
BUILT = shutil.ignore_patterns("__pycache__", "*.so")
# As under pip, the build's own output is not shown.
BUILD = """
import os, setuptools.build_meta
for stream in (1, 2):
    os.dup2(os.open("log", os.O_CREAT | os.O_WRONLY | os.O_APPEND), stream)
setuptools.build_meta.build_{}("dist")
"""


def files(root, folder):
    return {path.relative_to(root).as_posix() for path in (root / folder).rglob("*") if path.is_file()}


def test_the_sdist_and_its_wheel_hold_every_file_and_need_no_compiler(tmp_path):
    for folder in ("attnkern", "csrc"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=BUILT)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "CITATION.cff"):
        shutil.copy(ROOT / name, tmp_path)
    package, native = files(tmp_path, "attnkern"), files(tmp_path, "csrc")
    assert "attnkern/corpus/sample.en.txt" in package

    run([sys.executable, "-c", BUILD.format("sdist")], tmp_path)
    with tarfile.open(next(tmp_path.glob("dist/*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path / "unpacked", filter="data")
    [source] = (tmp_path / "unpacked").iterdir()
    assert source.name == f"attnkern-{attnkern.__version__}"
    assert f"\nversion: {attnkern.__version__}\n" in (source / "CITATION.cff").read_text()
    assert (files(source, "attnkern"), files(source, "csrc")) == (package, native)

    build = [sys.executable, "-c", BUILD.format("wheel")]
    bare = {"CXX": str(tmp_path / "no-compiler"), "ATTNKERN_CUDA": "0"}
    with pytest.raises(CheckError):
        run(build, source, **bare, ATTNKERN_REQUIRE_KERNELS="1")
    assert LOST in run_on_terminal(build, source, **bare, ATTNKERN_REQUIRE_KERNELS="0")
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == package


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lines = [
        *project["dependencies"],
        *(line for extra in ("triton", "inseq", "datasets", "pandas", "peft") for line in extras[extra]),
    ]
    declared = {re.split(r"[^\w-]", line)[0].lower().replace("_", "-") for line in lines}
    modules = set()
    for path in ROOT.glob("attnkern/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.split(".")[0])
    libraries = {module.lower().replace("_", "-") for module in modules - sys.stdlib_module_names - {"attnkern"}}
    assert "torch" in libraries
    assert libraries - declared == set()
