"""Each example of editing or recording attention runs, and finds what plain eager code finds."""

import runpy
from pathlib import Path

import matplotlib
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

from tests.blocks import eager
from tests.models import CLOSE

pytestmark = pytest.mark.pretrained
EXAMPLES = Path(__file__).parents[2] / "examples"
MOVERS = {9: [6, 9], 10: [0]}


@pytest.fixture(scope="module")
def loaded():
    return {}


@pytest.fixture
def run(loaded, monkeypatch, tmp_path):
    """Runs an example and returns its names. Each model and tokenizer is loaded once."""

    def once(load):
        def load_once(name, **options):
            if (load, name) not in loaded:
                loaded[load, name] = load(name, **options)
            return loaded[load, name]

        return load_once

    for kind in (tf.AutoModelForCausalLM, tf.AutoTokenizer):
        monkeypatch.setattr(kind, "from_pretrained", once(kind.from_pretrained))
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))


def edited_gpt2(example, **edits):
    return eager.edited(example["model"], [block.attn for block in example["model"].transformer.h], **edits)


def columns_of(example, *tokens):
    return [column for column, token in enumerate(example["batch"].tokens()) if token.lstrip("Ġ") in tokens]


def test_knockout_across_layers(run, capsys):
    example = run("knockout_across_layers")
    subject, chances = columns_of(example, "E", "iff", "el", "Tower"), example["chances"]
    assert (len(subject), list(chances)) == (4, [0, 3, 6, 9])
    for first, found in chances.items():

        def scores(layer, x, first=first):
            if first <= layer < first + 3:
                x[:, :, -1, subject] = -torch.inf
            return x

        with edited_gpt2(example, scores=scores):
            assert found == pytest.approx(example["chance_of_paris"](), rel=1e-3)
    assert f"{chances[9]:.4f}" in capsys.readouterr().out
    assert chances[9] < chances[6] < example["chance_of_paris"]()


def test_steer_generation(run):
    example = run("steer_generation")
    model, prompt = example["model"], example["batch"].input_ids[0]
    for (span, answer), word in zip(example["answers"].items(), ("sushi", "pizza"), strict=True):
        columns = columns_of(example, span)
        assert len(columns) == 1

        def weights(layer, p, columns=columns):
            p[..., columns] *= 4
            return p / p.sum(-1, keepdim=True)

        with torch.no_grad(), eager.edited(model, [x.self_attn for x in model.model.layers], weights=weights):
            logits = model(torch.cat([prompt, answer[:-1]])[None], logits_to_keep=len(answer)).logits
        assert torch.equal(logits[0].argmax(-1), answer)
        assert word in example["tokenizer"].decode(answer)


def test_ablate_heads(run):
    example = run("ablate_heads")
    found = list(example["results"].values())
    assert found == pytest.approx([2.006, 1.377, 1.693], abs=5e-4)
    for rows, difference in zip((slice(0), slice(None), slice(-1, None)), found, strict=True):

        def weights(layer, p, rows=rows):
            p[:, MOVERS.get(layer, []), rows] = 0
            return p

        with edited_gpt2(example, weights=weights):
            assert difference == pytest.approx(example["mary_less_john"](), abs=2e-4)


def test_find_induction_heads(run):
    example = run("find_induction_heads")
    with torch.no_grad(), edited_gpt2(example) as seen:
        example["model"](example["ids"])
    diagonals = [p.diagonal(1 - example["PERIOD"], 2, 3)[..., 1:] for p, _ in seen.values()]
    assert_close(example["scores"], torch.stack([x.mean((0, 2)) for x in diagonals]), **CLOSE)
    assert {(5, 1), (5, 5), (6, 9), (7, 10)} <= set(example["best"])
    assert Path("induction_heads.png").read_bytes().startswith(b"\x89PNG")


def test_patch_pattern(run):
    example = run("patch_pattern")
    with torch.no_grad(), edited_gpt2(example) as donor:
        example["model"](**example["donor"])

    def weights(layer, p):
        heads = MOVERS.get(layer, [])
        p[:, heads] = donor[layer][0][:, heads]
        return p

    with edited_gpt2(example, weights=weights):
        assert example["patched"] == pytest.approx(example["mary_less_john"](), abs=2e-4)
    assert example["patched"] > example["unchanged"] + 1


def test_rank_edges(run):
    example = run("rank_edges")
    assert example["labels"].tolist() == [[0, 1, 2, 2, 0, 0, 0, 0, 3, 3, 0, 0, 4, 4]]
    with edited_gpt2(example) as seen:
        mary, john = example["model"](**example["batch"]).logits[0, -1, example["tokenizer"].encode(" Mary John")]
    weights = [p for p, _ in seen.values()]
    by_pair = torch.cat(weights) * torch.cat(torch.autograd.grad(mary - john, weights))
    in_span = torch.nn.functional.one_hot(example["labels"][0]).float()
    assert_close(example["effects"], in_span.T @ by_pair @ in_span, **CLOSE)
