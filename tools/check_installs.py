"""Install the last commit as a stranger would, each way into a clean environment, and run the demo there.

pip builds and installs attnkern. uv adds the dependencies that the installed package declares, because it links them
from its cache where pip would unpack torch four times. On Linux the wheel is repaired as a released one is. It is
installed and run with no compiler on the PATH. This script needs only the standard library and git.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROUTES = ("wheel", "sdist", "git", "no-compiler")
HEAVY = {"torch", "transformers", "triton", "matplotlib", "numpy", "babel", "sacrebleu", "datasets"}
LOST = "C++ compiler"  # in every message that says what is lost without one

Command = Sequence[str | Path]


class CheckError(Exception):
    pass


def run(command: Command, cwd: Path, status: int = 0, **variables: str) -> str:
    """What the command printed, on either stream."""
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    expect(done.returncode == status, f"{' '.join(map(str, command))} exited with {done.returncode}", done.stdout)
    return done.stdout


def run_on_terminal(command: Command, cwd: Path, **variables: str) -> str:
    """What a user who typed the command would see."""
    screen, terminal = os.openpty()
    environment = os.environ | variables
    with subprocess.Popen(command, cwd=cwd, env=environment, preexec_fn=lambda: os.login_tty(terminal)) as process:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # how Linux ends a terminal
            while more := file.read(1 << 16):
                shown += more
    text = shown.decode(errors="replace")
    expect(process.returncode == 0, f"{' '.join(map(str, command))} exited with {process.returncode}", text)
    return text


def expect(holds: bool, fault: str, output: str) -> None:
    if not holds:
        raise CheckError(f"{fault}:\n{output[-4000:]}")


def imported(report: str) -> set[str]:
    """The top-level packages in what `python -X importtime` printed."""
    lines = (line for line in report.splitlines() if line.startswith("import time:"))
    return {line.split("|")[-1].strip().split(".")[0] for line in lines}


class Scratch:
    """A folder with a clone of the last commit, the installers, and one environment at a time."""

    def __init__(self, folder: Path, torch: str) -> None:
        self.folder, self.clone, self.env = folder, folder / "clone", folder / "env"
        self.tools = folder / "tools/bin"
        run(["git", "clone", "--quiet", ROOT, self.clone], folder)
        run([sys.executable, "-m", "venv", self.tools.parent], folder)
        self.pip("install", "uv", "build", "auditwheel>=6.8.2; sys_platform == 'linux'")
        self.pip("download", "--no-deps", "--dest", "torch", torch)  # the build that pip is set up to find
        [self.torch] = folder.glob("torch/*.whl")

    def pip(self, *arguments: str | Path) -> None:
        run([self.tools / "pip", *arguments], self.folder)

    def package(self, route: str) -> str:
        if route == "git":
            return f"git+{self.clone.as_uri()}"
        kind = "wheel" if route == "wheel" else "sdist"
        if not (self.folder / kind).exists():
            run([self.tools / "python", "-m", "build", f"--{kind}", "--outdir", kind, self.clone], self.folder)
        [built] = (self.folder / kind).iterdir()
        return str(self.repair(built) if kind == "wheel" and sys.platform == "linux" else built)

    def repair(self, wheel: Path) -> Path:
        """With the release's own command. No library should need copying in, so auditwheel may patch none."""
        settings = tomllib.loads((self.clone / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
        words = shlex.split(settings["linux"]["repair-wheel-command"])
        program, *arguments = (word.format(wheel=wheel, dest_dir="repaired") for word in words)
        run([self.tools / program, *arguments], self.folder, AUDITWHEEL_PATCHER="none")
        [repaired] = self.folder.glob("repaired/*manylinux*.whl")
        return repaired

    def variables(self, route: str) -> dict[str, str]:
        """For installing and running. Two routes get no compiler."""
        return {"PATH": str(self.env / "bin"), "CXX": ""} if route in ("wheel", "no-compiler") else {}

    def install(self, package: str, **variables: str) -> str:
        """Returns what pip showed."""
        shutil.rmtree(self.env, ignore_errors=True)
        run([sys.executable, "-m", "venv", "--without-pip", self.env], self.folder)
        python = self.env / "bin/python"
        pip = [self.tools / "pip", "--python", python, "install", "--no-deps", "--no-cache-dir", package]
        shown = run_on_terminal(pip, self.folder, **variables)

        listing = "from importlib.metadata import requires; print(*requires('attnkern'), sep='\\n')"
        declared = [line for line in run([python, "-c", listing], self.env).splitlines() if "extra ==" not in line]
        uv = [self.tools / "uv", "pip", "install", "--python", python, "--cache-dir", self.folder / "cache"]
        run([*uv, self.torch, *declared], self.folder)
        return shown

    def check(self, route: str) -> str:
        package, variables = self.package(route), self.variables(route)
        shown = self.install(package, **variables)
        home = Path(tempfile.mkdtemp(dir=self.folder))
        attnkern = self.env / "bin/attnkern"

        help_ = run([attnkern, "--help"], home, PYTHONPROFILEIMPORTTIME="1")
        loaded = imported(help_)
        expect("attnkern" in loaded and not loaded & HEAVY, f"--help imported {sorted(loaded & HEAVY)}", help_)

        fused = route != "no-compiler"
        backend = "cpu" if fused else "reference"
        doctor = run([attnkern, "doctor"], home, status=0 if fused else 1, **variables)
        demo = run([attnkern, "probe", "--device", "cpu"], home, **variables)
        expect(f"Backend: {backend}" in demo, f"the demo did not run on the {backend} backend", demo)
        expect(any(home.glob("runs/*/report.html")), "the demo wrote no report", demo)
        for name, output in {"pip": shown, "doctor": doctor, "the demo": demo}.items():
            fault = "complained of the compiler" if fused else "did not say what is lost"
            expect((LOST in output) != fused, f"{name} {fault}", output)
        found = f"the demo ran on the {backend} backend"
        if route == "wheel":
            threads = run([self.env / "bin/python", self.clone / "tools/check_wheel.py"], home, **variables)
            return f"{Path(package).name}, with no compiler: {found}, and {threads.splitlines()[-1]}"
        return found + ("" if fused else "; pip, doctor and the demo each said why")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.check_installs", description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES, help="default: all")
    parser.add_argument("--torch", default="torch", help="which torch to install, such as torch==2.13.0")
    options = parser.parse_args()
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "ATTNKERN_REQUIRE_KERNELS"):
        os.environ.pop(name, None)

    failed = False
    with tempfile.TemporaryDirectory(prefix="attnkern-installs-") as folder:
        # Each environment has the same path, so the libraries are byte-compiled once.
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(folder, "bytecode"))
        scratch = Scratch(Path(folder), options.torch)
        for route in options.routes:
            try:
                print(f"{route}: {scratch.check(route)}", flush=True)
            except CheckError as error:
                print(f"{route}: FAILED. {error}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
