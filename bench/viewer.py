"""The size of the viewer's page and the time that a browser takes to open it, beside CircuitsVis's where that has one.

The model is SmolLM2-135M, with 30 layers of 9 heads. Beyond `--whole` tokens only its first two layers are run, and
their logs stand for all 30, so that the page has as many heads as the whole model's. A page that is already in
`--pages` is not made again. It needs playwright, Chromium and Firefox, and for the peer `pip install circuitsvis`.
"""

import argparse
import importlib.util
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from playwright.sync_api import Browser, Page, sync_playwright
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnkern._models import log
from attnkern._viewer import write_page
from attnkern.viewing import view
from bench import _measure

MODEL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 30
BROWSERS = {
    "chromium": ("chromium", {"args": ["--disable-gpu"]}),
    "firefox": ("firefox-esr", {"channel": "moz-firefox"}),
}
# What is in the document once a page shows its attention.
SHOWN = {"attnkern": "#partners li", "circuitsvis": "canvas"}
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def make_ours(path: Path, text: str, length: int, whole: bool) -> None:
    shape = {"max_position_embeddings": length, "num_hidden_layers": LAYERS if whole else 2}
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **shape)

    def with_all_layers(path: Path, recordings: list, **options: object) -> object:
        repeated = [x._replace(layers={n: x.layers[n % len(x.layers)] for n in range(LAYERS)}) for x in recordings]
        return write_page(path, repeated, **options)

    with mock.patch.object(log, "write_page", with_all_layers):
        view(model, text, path, truncate=True)


def make_theirs(path: Path, text: str, length: int) -> None:
    from circuitsvis.attention import attention_patterns

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(text, truncation=True, max_length=length, return_tensors="pt").input_ids
    with torch.no_grad():
        weights = torch.cat(model(ids, output_attentions=True).attentions, 1)[0]
    path.write_text(attention_patterns([tokenizer.decode(one) for one in ids[0]], weights).local_src, "utf-8")


def seconds(page: Page, action: Callable[[], object], selector: str) -> float:
    start = time.perf_counter()
    action()
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector, timeout=120_000)
    page.evaluate(PAINTED)
    return time.perf_counter() - start


def visit(browser: Browser, viewer: str, path: Path) -> dict[str, float]:
    """In a new tab with an empty cache."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    found = {"open_s": seconds(page, lambda: page.goto(path.resolve().as_uri(), timeout=120_000), SHOWN[viewer])}
    if viewer == "attnkern":
        other = page.locator("#heads [role=option]:not(.omitted, [aria-selected=true])").first.get_attribute("id")
        found["other_head_s"] = seconds(
            page, lambda: page.evaluate(f"document.getElementById('{other}').click()"), f"#{other}[aria-selected=true]"
        )
        found["heads"] = page.locator("#heads [role=option]:not(.omitted)").count()
    page.close()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="at least as many tokens as the longest page has")
    parser.add_argument("--lengths", type=int, nargs="+", default=[64, 1024, 32768])
    parser.add_argument("--whole", type=int, default=1024, help="the most tokens at which all layers are run")
    parser.add_argument("--peer", type=int, default=64, help="the most tokens at which CircuitsVis is run")
    parser.add_argument("--rounds", type=int, default=3, help="0 only makes the pages")
    parser.add_argument("--pages", type=Path, default=Path("build/viewer"))
    parser.add_argument("--out", type=Path, default=Path("bench/results"))
    options = parser.parse_args()

    text, pages = options.text.read_text("utf-8"), {}
    if len(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids) < max(options.lengths):
        parser.error(f"{options.text} has fewer than {max(options.lengths):,} tokens")
    options.pages.mkdir(parents=True, exist_ok=True)
    for length in options.lengths:
        path = pages["attnkern", length] = options.pages / f"attnkern-{length}.html"
        if not path.exists():
            make_ours(path, text, length, length <= options.whole)
        if length <= options.peer and importlib.util.find_spec("circuitsvis"):
            path = pages["circuitsvis", length] = options.pages / f"circuitsvis-{length}.html"
            if not path.exists():
                make_theirs(path, text, length)
    if not options.rounds:
        return

    rows = []
    with sync_playwright() as playwright:
        for name, (program, settings) in BROWSERS.items():
            browser = getattr(playwright, name).launch(executable_path=shutil.which(program), **settings)
            for (viewer, length), path in pages.items():
                visits = [visit(browser, viewer, path) for _ in range(options.rounds)]
                row = {"viewer": viewer, "tokens": length, "megabytes": f"{path.stat().st_size / 1e6:.1f}"}
                row |= {"heads": visits[0].get("heads", 9 * LAYERS), "browser": f"{name} {browser.version}"}
                for measure in ("open_s", "other_head_s"):
                    row[measure] = (
                        f"{statistics.median(x[measure] for x in visits):.2f}" if measure in visits[0] else ""
                    )
                rows.append(row | {"rounds": options.rounds, "hardware": _measure.hardware(torch.device("cpu"))})
                print(rows[-1], flush=True)
            browser.close()
    _measure.write_csv(options.out / "viewer.csv", rows)


if __name__ == "__main__":
    main()
