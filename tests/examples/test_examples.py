"""Each example of editing or recording attention runs, and finds what plain eager code finds."""

import runpy
from pathlib import Path

import matplotlib
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import attnkern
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
            found = loaded[load, name]
            return found.requires_grad_() if isinstance(found, torch.nn.Module) else found  # an example may freeze it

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


def test_mean_ablation(run):
    example = run("mean_ablation")
    with torch.no_grad(), edited_gpt2(example) as others:
        example["model"](**example["others"])

    def outputs(layer, x):
        heads = MOVERS.get(layer, [])
        x[:, heads] = others.outputs[layer][0][:, heads].mean(0)
        return x

    with edited_gpt2(example, outputs=outputs):
        assert example["ablated"] == pytest.approx(example["mary_less_john"](), abs=2e-4)
    assert (example["mary_less_john"](), example["ablated"]) == pytest.approx((2.006, 1.725), abs=1e-3)


@torch.no_grad()
def test_patch_heads(run):
    with torch.enable_grad():
        example = run("patch_heads")
    exact, estimated = example["exact"], example["estimated"]
    with edited_gpt2(example) as clean:
        example["model"](**example["clean"])
    for chosen, head in ((7, 9), (8, 6), (9, 0), (9, 9)):

        def outputs(layer, x, chosen=chosen, head=head):
            if layer == chosen:
                x[:, head] = clean.outputs[layer][0][:, head]
            return x

        with edited_gpt2(example, outputs=outputs):
            assert_close(exact.values[chosen - 7, head], example["mary_less_john"](), atol=2e-4, rtol=0)
    assert torch.stack([exact.values.flatten(), estimated.values.flatten()]).corrcoef()[0, 1] > 0.9


def test_attribute_logits(run):
    example = run("attribute_logits")
    model, direction = example["model"], example["direction"]
    with edited_gpt2(example) as seen:
        logits = model(**example["batch"]).logits[0, -1, example["tokenizer"].encode(" Mary John")]
    bias = (example["mary"] - example["john"]) @ model.transformer.ln_f.bias
    assert_close(example["streams"][0] @ direction + bias, logits[0] - logits[1], atol=1e-3, rtol=0)
    in_span = torch.nn.functional.one_hot(example["labels"][0]).float()
    for layer, block in enumerate(model.transformer.h):
        by_key = (seen.outputs[layer][1][0] @ (block.attn.c_proj.weight @ direction).view(12, 64, 1))[..., 0]
        assert_close(example["effects"][layer], seen[layer][0][0, :, -1] * by_key @ in_span, **CLOSE)
    largest = torch.stack(torch.unravel_index(example["effects"].flatten().topk(3).indices, (12, 12, 4)), 1)
    assert sorted(largest.tolist()) == [[9, 6, 1], [9, 9, 1], [10, 0, 1]]  # the name movers, from "Mary"


def test_map_sentences(run):
    example = run("map_sentences")
    with torch.no_grad(), edited_gpt2(example) as seen:
        example["model"](example["ids"])
    in_sentence = torch.nn.functional.one_hot(example["labels"][0]).float()[:, 1:]
    weights = torch.cat([p for p, _ in seen.values()]).mean((0, 1))
    assert len(example["sentences"]) > 3
    assert_close(example["pooled"], in_sentence.T @ weights @ in_sentence, **CLOSE)


def test_align_words(run):
    example = run("align_words")
    modules = [block.layer[1].EncDecAttention for block in example["model"].decoder.block]
    with torch.no_grad(), eager.edited(example["model"], modules) as seen:
        example["model"](**example["batch"])
        norms = {
            n: (seen.outputs[n][1][0] @ modules[n].o.weight.T.view(8, 64, -1)).norm(dim=2) for n in example["LAYERS"]
        }
    weights = sum((seen[n][0][0] * x[:, None]).sum(0) for n, x in norms.items())
    source, target = (torch.nn.functional.one_hot(example[name][0]).float() for name in ("source", "target"))
    assert_close(example["scores"], (target.T @ weights @ source)[1:, 5:], rtol=1e-3, atol=1e-2)
    assert {"Hund": "dog", "Brot": "bread", "gefressen": "eaten"}.items() <= example["alignment"].items()


def test_find_retrieval_heads(run):
    example = run("find_retrieval_heads")
    assert example["tokenizer"].decode(example["answer"]).strip() == example["needle"]
    with torch.no_grad(), edited_gpt2(example) as seen:
        example["model"](example["ids"][None, :-1])
    copied = example["in_needle"].nonzero()[:, 0]
    expected = torch.cat([p[:, :, -len(copied) :].argmax(3) for p, _ in seen.values()]) == copied
    assert_close(example["scores"], expected.float().mean(2))
    assert example["scores"].max() > 0.7


def test_gate_heads(run):
    example = run("gate_heads")
    gates, sharpness = (torch.ones(12, 12, 1, 1, requires_grad=True) for _ in range(2))
    with edited_gpt2(example, scores=lambda n, x: x * sharpness[n], outputs=lambda n, x: x * gates[n]):
        loss = example["model"](example["ids"], labels=example["ids"]).loss
    expected = [x[..., 0, 0] for x in torch.autograd.grad(loss, [gates, sharpness])]
    assert_close([example["by_gate"], example["by_sharpness"]], expected, **CLOSE)


@torch.no_grad()
def test_smollm2_writes_the_same_texts_before_inside_and_after_a_record_block():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(name), tf.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(
        ["The capital of France is", "Once upon a time, a small"],
        return_tensors="pt",
        padding=True,
        padding_side="left",
    )
    assert model.dtype == torch.bfloat16

    def write():
        found = model.generate(
            **batch, max_new_tokens=8, do_sample=False, return_dict_in_generate=True, output_logits=True
        )
        return found.sequences, found.logits

    before = write()
    with attnkern.record(model, "entropy"):
        inside = write()
    assert_close([inside, write()], [before, before], rtol=0, atol=0)
