"""`attnkern sweep`. Its options are the keywords of `attnkern.student.sweep`."""

from typing import Any

from attnkern._core.errors import InputError
from attnkern.cli import _shared
from attnkern.cli._train import add_running_options


def add(commands: Any) -> None:
    parser = _shared.add_command(
        commands,
        "sweep",
        run,
        help="rank attribution methods by what a grid of students gains from them",
        description="Make the maps that a study lacks, train its grid of students, and write the report. Processes "
        "with the same --out, such as torchrun's, share the students out.",
    )
    option = parser.add_argument
    option("study", metavar="STUDY", help="a TOML file, or a bundled study: sample (minutes on a CPU) or paper")
    option("--out", metavar="DIR", help="the sweep's folder; it resumes there (default: one under runs/)")
    option("--only", metavar="PATTERN", action="append", help="just these cells, such as 'de-en/attention.*'")
    option("--overwrite", action="store_true", help="discard the students that the folder holds, and keep the maps")
    add_running_options(option)


def run(**options: Any) -> int:
    from attnkern.student import sweep

    result = sweep(**options)
    print(result)
    if result.failed:
        (cell, cause), count = next(iter(result.failed.items())), len(result.failed)
        raise InputError(f"{count:,} of the cells failed, and the same command tries them again. In {cell}: {cause}")
    return 0
