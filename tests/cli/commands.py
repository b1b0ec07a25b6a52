"""Each command at its smallest, so that one test can be put to them all."""

import itertools
import json
from pathlib import Path

from safetensors.torch import load_file

COMMANDS = ["probe", "attribute", "train", "lstm", "sweep"]
TEACHER = str(Path(__file__).parents[1] / "released/teacher")
_WORDS = {"the": "der", "dog": "Hund", "sees": "sieht", "café": "Café"}  # the teacher's
PAIRS = [(" ".join(words), " ".join(map(_WORDS.get, words))) for words in itertools.permutations(_WORDS, 3)]

_STUDY = """
[shape]
layers = 1
width = 8
heads = 2
feed_forward = 8
[training]
epochs = 2
[[task]]
teacher = {model}
source_lang = "en"
target_lang = "de"
train = {text}
valid = {text}
test = {text}
[[grid]]
method = "attention"
"""


def arguments(command, out, source, target, model):
    text = ["--source", source, *(["--target", target] if target and command != "probe" else [])]
    common = ["--out", out, "--device", "cpu", "--no-progress"]
    if command == "sweep":
        sides = ", ".join(f"{k} = {json.dumps(x)}" for k, x in {"source": source, "target": target}.items() if x)
        Path("study.toml").write_text(_STUDY.format(model=json.dumps(model), text=f"{{{sides}}}"))
        return ["sweep", "study.toml", *common]
    shape = [f"--shape={setting}" for setting in ("layers=1", "width=8", "heads=2", "feed_forward=8")]
    own = {
        "probe": ["probe", "--model", model, "--max-new-tokens", "3", "--batch-size", "1", "--kinds", "uniform"],
        "attribute": ["attribute", "--model", model, "--method", "attention", "--shard-size", "4"],
        "train": ["train", "--teacher", model, "--epochs", "4", *shape],
        "lstm": ["train", "--arch", "lstm", "--epochs", "3", "--source-lang", "en"],
    }
    return [*own[command], *text, "--target-lang", "de", *common]


def results(command, out):
    """What the command computed, without the names of its inputs and the times that it took."""
    patterns = {"probe": "tokens.jsonl", "attribute": "shard-*"}
    files = sorted(Path(out).rglob(patterns.get(command, "model.safetensors")))
    assert files
    if command == "probe":
        return [file.read_bytes() for file in files]
    return [{name: x.tolist() for name, x in load_file(file).items()} for file in files]
