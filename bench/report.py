"""Print a result file's ratios and draw its plot, or rewrite the tables of docs/benchmarks.md."""

import argparse
import csv
import importlib.util
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

# What each row compares: our mode, the peer's mode, the peer, and the passes.
COMPARISONS = {
    "`multiply` against plain SDPA": ("multiply", "plain", "sdpa", "forward"),
    "`multiply` against plain SDPA, with backward": ("multiply", "plain", "sdpa", "forward+backward"),
    "`add` against SDPA with a bias": ("add", "add", "sdpa_bias", "forward"),
    "`multiply` against eager": ("multiply", "multiply", "eager", "forward"),
    "`multiply` against eager, with backward": ("multiply", "multiply", "eager", "forward+backward"),
    "`multiply` against `torch.compile`": ("multiply", "multiply", "compiled", "forward"),
    "`multiply` against FlexAttention": ("multiply", "multiply", "flex", "forward"),
    "`multiply` against FlexAttention, with backward": ("multiply", "multiply", "flex", "forward+backward"),
    "`zero_out_max` against eager": ("zero_out_max", "zero_out_max", "eager", "forward"),
    "`zero_out_max` against `torch.compile`": ("zero_out_max", "zero_out_max", "compiled", "forward"),
    "all seven against eager": ("seven", "seven", "eager", "forward"),
    "all seven against eager, with backward": ("seven", "seven", "eager", "forward+backward"),
    "all seven against `torch.compile`": ("seven", "seven", "compiled", "forward"),
}
TITLES = {
    "1024": "1,024",
    "32-padded": "32, padded",
    "128-padded": "128, padded",
    "decode": "decoding",
    "decode-single": "decoding, one sentence",
    "luong": "Luong",
}
PLOTTED = {"attnkern": "multiply", "sdpa": "plain", "flex": "multiply", "compiled": "multiply", "eager": "multiply"}
LABELS = ("attnkern", "SDPA, with no map", "FlexAttention", "torch.compile", "eager")
COLOURS = ("#0b6e99", "#444444", "#8fb9a8", "#e0b060", "#c8705a")


class Results:
    def __init__(self, path: Path) -> None:
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        keys = ("work", "passes", "threads", "mode", "heads", "contender")
        self.times = {tuple(row[key] for key in keys): float(row["median_ms"]) for row in rows}
        self.work = list(dict.fromkeys(row["work"] for row in rows))
        self.threads = list(dict.fromkeys(row["threads"] for row in rows))

    def ratio(self, work: str, threads: str, mode: str, peer_mode: str, peer: str, passes: str) -> float | None:
        theirs = self.times.get((work, passes, threads, peer_mode, "all", peer))
        own = self.times.get((work, passes, threads, mode, "all", "attnkern"))
        return theirs / own if theirs and own else None

    def extremes(self, work: str, threads: str) -> tuple[float, float]:
        """Over single modes, heads and passes: our worst time over our plain one, and our least lead over eager."""
        own = [key for key in self.times if key[0] == work and key[2] == threads and key[5] == "attnkern"]
        return (
            max(self.times[k] / self.times[*k[:3], "plain", "all", "attnkern"] for k in own if k[3] != "seven"),
            min(self.times[*k[:5], "eager"] / self.times[k] for k in own if (*k[:5], "eager") in self.times),
        )


def _line(label: str, cells: Iterable[str]) -> str:
    return f"| {label} | {' | '.join(cells)} |"


def _table(corner: str, columns: Sequence[str], rows: Mapping[str, Iterable[str]]) -> str:
    lines = [_line(corner, (TITLES.get(name, name) for name in columns)), _line("---", ["---:"] * len(columns))]
    return "\n".join(lines + [_line(TITLES.get(label, label), cells) for label, cells in rows.items()])


def comparisons(results: Results, work: Sequence[str], threads: Sequence[str]) -> str:
    """A cell has one ratio for each number of threads."""

    def cell(name: str, comparison: tuple[str, str, str, str]) -> str:
        ratios = [results.ratio(name, count, *comparison) for count in threads]
        return " / ".join(f"{x:.2f}" for x in ratios) if all(ratios) else ""

    rows = {label: [cell(name, comparison) for name in work] for label, comparison in COMPARISONS.items()}
    return _table(f"threads: {' / '.join(threads)}", work, {label: row for label, row in rows.items() if any(row)})


def extremes(results: Results, threads: str) -> str:
    columns = ["the worst mode against eager", "our dearest single mode ÷ our plain attention"]
    rows = {work: [f"{x:.2f}" for x in reversed(results.extremes(work, threads))] for work in results.work}
    return _table(f"threads: {threads}", columns, rows)


def rewrite(page: Path, folder: Path) -> None:
    """Replace the table that follows each `<!-- table: NAME -->` with the one from the CPU results in `folder`."""
    headline, every = Results(folder / "headline-cpu.csv"), Results(folder / "attention-cpu.csv")
    tables = {
        # The plain forward pass at these lengths stands in the table of the strongest peers.
        "headline": re.sub(
            r"(?m)^\| `multiply` against plain SDPA \|.*\n", "", comparisons(headline, headline.work, headline.threads)
        ),
        "others": comparisons(every, [work for work in every.work if work not in headline.work], every.threads[-1:]),
        "extremes": extremes(every, every.threads[-1]),
    }
    text = page.read_text(encoding="utf-8")
    for name, table in tables.items():
        text, found = re.subn(rf"(<!-- table: {name} -->\n\n)(\|.*\n)+", rf"\g<1>{table}\n", text)
        if found != 1:
            raise SystemExit(f"{page} must have one table after <!-- table: {name} -->, and has {found}")
    page.write_text(text, encoding="utf-8")


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    threads = results.threads[-1]
    lengths = [work for work in results.work if work.isdigit()]
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, passes in zip(panels, ("forward", "forward+backward"), strict=True):
        for place, ((peer, mode), label, colour) in enumerate(zip(PLOTTED.items(), LABELS, COLOURS, strict=True)):
            ratios = [results.ratio(work, threads, "multiply", mode, peer, passes) for work in lengths]
            bars = {i + (place - 2) / 6: ratio for i, ratio in enumerate(ratios) if ratio}
            if bars:
                drawn = axes.bar(list(bars), list(bars.values()), 0.16, label=label, color=colour)
                axes.bar_label(drawn, fmt="%.1f", fontsize=8)
        axes.set(title=passes.replace("+", " and "), xlabel="length", xticks=range(len(lengths)), xticklabels=lengths)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("time ÷ attnkern's, multiplying a map in")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def show(path: Path) -> None:
    results = Results(path)
    tables = comparisons(results, results.work, results.threads), *(extremes(results, n) for n in results.threads)
    print("The peer's time ÷ attnkern's", *tables, sep="\n\n")
    if importlib.util.find_spec("matplotlib") and any(work.isdigit() for work in results.work):
        plot(results, path.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path, help="a result file or, with --page, their folder")
    parser.add_argument("--page", type=Path, metavar="FILE.md", help="the page whose tables to rewrite")
    options = parser.parse_args()
    if options.page:
        rewrite(options.page, options.results)
    else:
        show(options.results)


if __name__ == "__main__":
    main()
