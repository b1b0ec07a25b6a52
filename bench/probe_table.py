"""Write the paper's eight rows for a finished probe run, as per cent of tokens preserved.

python -m bench.probe_table runs/lstm-test bench/results/probe_lstm.csv
"""

import argparse
import csv
import json
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("table", type=Path, help="the CSV file to write")
    options = parser.parse_args()
    tokens = json.loads((options.run / "summary.json").read_bytes())["tokens"]
    classes = ("function", "content")
    with options.table.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["kind", *classes])
        for kind, preserved in tokens["preserved"].items():
            writer.writerow([kind, *(f"{100 * preserved[name] / tokens['counted'][name]:.1f}" for name in classes)])


if __name__ == "__main__":
    main()
