"""Check `attnkern.patch` on every text family of the installed transformers, and write the table of docs/families.md.

python -m tools.families              # all, in a few minutes
python -m tools.families llama jamba  # some, and write nothing
"""

import argparse
import collections
import resource
import sys
import traceback
import warnings
from pathlib import Path

import huggingface_hub
import torch
import transformers

from tools import family_checks, toy_models

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
HEADING = "## Results\n"  # the page is rewritten from here on
MOST_BYTES = 6 << 30  # for what a toy allocates beside its weights, which `toy_models` counts beforehand


def row(family: str) -> tuple[str, str]:
    """The verdict, and the sites or the reason."""
    try:
        model = toy_models.build(family)
    except ImportError:
        return "not run", "it needs another library"
    except MemoryError:
        return "not run", "its toy is too large"
    except Exception as error:
        needs_more = any(word in str(error) for word in ("pixel_values", "_embeds", "_feats", "_patches", "required"))
        return "not run", "it needs more than text" if needs_more else "its toy does not run with eager attention"
    try:
        return family_checks.check(model)
    except Exception as error:
        traceback.print_exc()
        return "FAULT", (str(error) or type(error).__name__).splitlines()[0]


def table(rows: dict[str, tuple[str, str]]) -> str:
    """Markdown, with the families of one verdict and reason in one row."""
    groups = collections.defaultdict(list)
    for family, result in rows.items():
        groups[result].append(f"`{family}`")
    counts = collections.Counter(verdict for verdict, _ in rows.values())
    lines = [
        f"transformers {transformers.__version__} and torch {torch.__version__.partition('+')[0]}, on a CPU: "
        f"{len(rows)} families, of which {counts['matches']} match, {counts['refused']} are refused, "
        f"{counts['not run']} are not run and {counts['FAULT']} fail.",
        "",
        "| verdict | sites, or the reason | families, by `model_type` |",
        "| --- | --- | --- |",
    ]
    order = ("FAULT", "matches", "refused", "not run")
    for verdict, detail in sorted(groups, key=lambda x: (order.index(x[0]), -len(groups[x]), x[1])):
        lines.append(f"| {verdict} | {detail} | {', '.join(groups[verdict, detail])} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help="model types; all by default")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page whose results a whole run replaces")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.families) - set(toy_models.families())):
        parser.error(f"transformers {transformers.__version__} has no text family {', '.join(unknown)}")

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some default configs name a model to download
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    rows = {}
    for family in arguments.families or toy_models.families():
        rows[family] = row(family)
        print(family, *rows[family], sep="\t", flush=True)
    if not arguments.families:
        introduction = arguments.page.read_text().partition(HEADING)[0] if arguments.page.exists() else ""
        arguments.page.write_text(f"{introduction}{HEADING}\n{table(rows)}")
    return any(verdict == "FAULT" for verdict, _ in rows.values())


if __name__ == "__main__":
    sys.exit(main())
