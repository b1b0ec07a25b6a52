"""Check that a whole probe run, report included, takes linear time and flat memory from 1,000 sentences to 10,000.

    python -m bench.probe_scaling --out bench/results

The model is a tiny random T5, so that the work around it is most of what is measured.
"""

import argparse
import functools
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

if not __package__:  # run as a file
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from attnkern.corpus.sentences import SAMPLE
from attnkern.probing import probe
from bench._measure import hardware, peak_mib, write_csv

COUNTS = (1_000, 10_000)
MOST_SLOWDOWN = 1.25  # of a sentence's time
MOST_GROWTH_MIB = 16  # the larger run's files come to more than that
WORDS = sorted(set(SAMPLE.read_text("utf-8").split()))


def tiny_t5() -> tuple[torch.nn.Module, transformers.T5Tokenizer]:
    pieces = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS)]
    torch.manual_seed(0)
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=len(pieces), decoder_start_token_id=0, **shape)
    )
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))  # or it would repeat one token
    return model, transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def run(model: torch.nn.Module, tokenizer: object, count: int, folder: Path) -> None:
    generator = random.Random(0)
    sentences = (" ".join(generator.choices(WORDS, k=generator.randint(5, 20))) for _ in range(count))
    result = probe(
        model, sentences, tokenizer=tokenizer, target_lang="en", max_new_tokens=12, out=folder, progress=False
    )
    assert result.summary["sentences"]["probed"] == count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, metavar="DIR", help="write probe_scaling.csv there")
    options, device = parser.parse_args(), torch.device("cpu")
    torch.set_num_threads(1)
    job, rows = functools.partial(run, *tiny_t5()), []
    with tempfile.TemporaryDirectory() as scratch:
        job(100, Path(scratch, "warm"))
        for count in COUNTS:
            folder, start = Path(scratch, str(count)), time.process_time()
            memory = peak_mib(functools.partial(job, count, folder), device)
            seconds = time.process_time() - start
            stored = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 2**20
            print(f"{count:,} sentences: {seconds:.1f} CPU s, {memory or '?'} MiB in use, {stored:.1f} MiB stored")
            rows.append({
                "sentences": count, "cpu_s": f"{seconds:.2f}", "peak_mib": memory, "stored_mib": f"{stored:.1f}",
                "hardware": hardware(device), "threads": 1, "torch": torch.__version__,
            })  # fmt: skip
    if options.out:
        write_csv(options.out / "probe_scaling.csv", rows)
    small, large = rows
    if float(large["cpu_s"]) / COUNTS[1] > MOST_SLOWDOWN * float(small["cpu_s"]) / COUNTS[0]:
        sys.exit("the time grows faster than the corpus")
    if small["peak_mib"] and float(large["peak_mib"]) > float(small["peak_mib"]) + MOST_GROWTH_MIB:
        sys.exit("the memory grows with the corpus")


if __name__ == "__main__":
    main()
