"""`attnkern report`."""

from typing import Any


def add(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="write the page and tables of a probe or a sweep again, without the model",
        description="Write report.html and the CSV and LaTeX tables again, from a run's stored files alone.",
    )
    parser.set_defaults(run=run)
    parser.add_argument("folder", metavar="DIR", help="the --out folder of `attnkern probe` or `attnkern sweep`")


def run(folder: str) -> int:
    from attnkern.report import report

    print(f"Report: {report(folder)}")
    return 0
