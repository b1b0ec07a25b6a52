"""`attnkern report`."""

from typing import Any


def add(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="write a run's page, tables and figures, without the model",
        description="Write report.html, the tables as CSV and LaTeX, and the figures as PDF and SVG, from a run's "
        "stored files alone.",
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "folder", metavar="DIR", help="the --out folder of `attnkern probe`, `attribute`, `train` or `sweep`"
    )


def run(folder: str) -> int:
    from attnkern.report import report

    print(f"Report: {report(folder)}")
    return 0
