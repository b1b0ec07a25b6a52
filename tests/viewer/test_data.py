"""What a page holds, against the weights that transformers' eager attention gives."""

import gzip

import numpy as np
import pytest
import torch
import transformers

import attnkern
from attnkern._core.errors import InputError
from attnkern.cli import main
from attnkern.viewing import view
from tests.viewer.texts import TARGET, TEXT, Held, model_for, words

TOP = ["top_keys", "top_weights"]
STORED = {"abs": 1e-4}  # a weight is stored to four decimals


def top_of(weights, k):
    return torch.zeros_like(weights).scatter(-1, *weights.topk(min(k, weights.shape[-1]))[::-1]).numpy()


def pooled(weights, site):
    rows, columns = (torch.nn.functional.one_hot(torch.tensor(site[x]["groups"])).float() for x in ("queries", "keys"))
    sums = rows.T @ weights @ columns
    return (sums / sums.sum(1, keepdim=True)).numpy()


@torch.no_grad()
def attentions(model, **inputs):
    return model(**inputs, output_attentions=True)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_page_holds_the_models_weights_and_figures(family):
    tokenizer = words()
    model, ids = model_for(family, tokenizer), tokenizer(TEXT, return_tensors="pt").input_ids
    weights, held = (
        attentions(model, input_ids=ids).attentions[1][0, 2],
        Held(view(model, TEXT, tokenizer=tokenizer, top_k=3)),
    )
    top, sentences = held.head(1, 2)
    [site] = held.data["sites"]
    assert "".join(held.data["texts"]["text"]["pieces"]).strip() == TEXT
    assert site["keys"]["groups"] == [0, *[1] * 5, *[2] * 5, *[3] * 7]
    assert top == pytest.approx(top_of(weights, 3), **STORED)
    assert sentences == pytest.approx(pooled(weights, site), **STORED)

    figures, away = site["versions"]["plain-raw"], (torch.arange(18)[:, None] - torch.arange(18)).abs().numpy()
    expected = (
        torch.special.entr(weights).sum(1).mean(),
        weights[:, 0].mean(),
        (top * away)[:, 1:].sum() / top[:, 1:].sum(),
    )
    assert [figures[name][6] for name in ("entropy", "first", "distance")] == pytest.approx(
        np.array(expected), abs=2e-3
    )


@torch.no_grad()
def test_norm_weighted_attention_is_a_share_of_its_whole_row():
    tokenizer = words()
    model, ids = model_for("llama", tokenizer), tokenizer(TEXT, return_tensors="pt").input_ids
    layer = model.model.layers[0]
    values = layer.self_attn.v_proj(layer.input_layernorm(model.model.embed_tokens(ids)))[0, :, 8:]  # of heads 2 and 3
    weights = attentions(model, input_ids=ids).attentions[0][0, 3] * (
        values @ layer.self_attn.o_proj.weight[:, 24:].T
    ).norm(dim=1)
    held = Held(view(model, TEXT, tokenizer=tokenizer, top_k=3))
    top, sentences = held.head(0, 3, version="plain-norm")
    assert top == pytest.approx(top_of(weights / weights.sum(1, keepdim=True), 3), **STORED)
    assert sentences == pytest.approx(pooled(weights, held.data["sites"][0]), **STORED)


def test_a_model_with_no_plain_output_projection_shows_its_raw_attention_and_one_with_no_attention_is_refused():
    tokenizer = words()
    shape = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 2, "eos_token_id": 1}
    page = view(transformers.BitNetForCausalLM(transformers.BitNetConfig(**shape, **heads)), TEXT, tokenizer=tokenizer)
    assert (Held(page).data["sites"][0]["versionNames"], "<h1>The raw attention" in page.html) == (["plain-raw"], True)
    with pytest.raises(InputError, match="cannot view MambaForCausalLM"):
        view(transformers.MambaForCausalLM(transformers.MambaConfig(**shape)), TEXT, tokenizer=tokenizer)


@pytest.mark.parametrize("family", ["t5", "m2m_100"])
def test_an_encoder_decoder_has_three_sites_and_a_knockout_cuts_its_cross_attention(family):
    tokenizer = words(ends=True)
    model = model_for(family, tokenizer)
    held = Held(view(model, TEXT, tokenizer=tokenizer, target=TARGET, top_k=32, knockout="bridge"))
    source, labels = (tokenizer(text, return_tensors="pt").input_ids for text in (TEXT, TARGET))
    found = attentions(model, input_ids=source, labels=labels)
    assert [site["name"] for site in held.data["sites"]] == ["cross", "encoder", "decoder"]
    assert held.data["texts"]["text"]["pieces"][-1] == " </s> "
    for site, weights in enumerate([found.cross_attentions, found.encoder_attentions, found.decoder_attentions]):
        rows, columns = weights[1].shape[2:]
        assert held.head(1, 0, site)[0][:rows, :columns] == pytest.approx(weights[1][0, 0].numpy(), **STORED)
    cut = found.cross_attentions[0][0, 0].index_fill(1, torch.tensor([1, 16]), 0)
    assert held.head(0, 0, version="edited-raw")[0][:-1] == pytest.approx(
        (cut / cut.sum(1, keepdim=True)).numpy(), **STORED
    )


@pytest.mark.parametrize("stats", [TOP, ["weights"]])
def test_a_log_of_generate_shows_one_row_of_a_padded_batch_with_its_new_tokens(stats):
    tokenizer = words()
    model = model_for("llama", tokenizer)
    batch = tokenizer([TEXT, TARGET], return_tensors="pt", padding=True, padding_side="left")
    with attnkern.record(model, stats, **({"top_k": 32} if stats == TOP else {})) as log:
        ids = model.generate(**batch, max_new_tokens=4, do_sample=False, suppress_tokens=[0, 1, 2, 3])
    held = Held(log.to_html(tokenizer=tokenizer, ids=ids, row=1))
    text, (top, sentences) = held.data["texts"]["text"], held.head(1, 1)
    assert (text["start"], "".join(text["pieces"]).strip()) == (12, tokenizer.decode(ids[1, 12:]))
    weights = attentions(model, input_ids=ids[1:, 12:-1]).attentions[1][0, 1]
    assert top == pytest.approx(np.pad(weights, (0, 1)), **STORED)  # the last token was never an input
    assert sentences[:2].sum(1) == pytest.approx(1, abs=1e-3)
    assert held.data["sites"][0]["versions"]["plain-raw"]["wholeMap"] is (stats != TOP)


@pytest.mark.parametrize("rows", [None, slice(-3, None)])
def test_a_map_of_the_users_own_groups_counts_only_the_recorded_tokens(rows):
    tokenizer = words()
    model = model_for("gpt2", tokenizer)
    batch = tokenizer([TEXT, TARGET], return_tensors="pt", padding=True)
    labels, _ = attnkern.span_labels(tokenizer, batch, by="sentence")
    with attnkern.record(
        model, [*TOP, "pooled"], top_k=1, groups=labels, query_groups=slice(4, None), rows=rows
    ) as log:
        model(**batch)
    for row, text in list(enumerate([TEXT, TARGET]))[: 1 if rows else 2]:
        weights = attentions(model, input_ids=tokenizer(text, return_tensors="pt").input_ids).attentions[0][0, 1]
        expected = torch.zeros(4).index_add(0, labels[row, : len(weights)], weights[rows or slice(4, None)].mean(0))
        _, found = Held(log.to_html(tokenizer=tokenizer, ids=batch.input_ids, row=row)).head(0, 1)
        assert found[1] == pytest.approx(expected[1 : 1 + found.shape[1]].numpy(), **STORED)
    if rows:
        with pytest.raises(ValueError, match="only padding of row 1"):
            log.to_html(tokenizer=tokenizer, ids=batch.input_ids, row=1)


def test_a_full_page_keeps_the_chosen_heads_and_then_the_most_telling():
    tokenizer, text = words(), " ".join([TEXT] * 7)
    model = model_for("gpt2", tokenizer)
    whole = view(model, text, tokenizer=tokenizer)
    megabytes = (len(whole.html.encode()) - 30_000) / 1e6
    sharp = Held(whole).data["sites"][0]["versions"]["plain-raw"]["sharp"]
    best, worst = (divmod(int(choose(sharp)), 4) for choose in (np.argmax, np.argmin))
    page = view(model, text, tokenizer=tokenizer, max_megabytes=megabytes, heads={worst[0]: [worst[1]]})
    assert len(page.html.encode()) <= megabytes * 1e6
    assert (whole.omitted, 0 < page.omitted == 8 - len(page.heads["decoder"])) == (0, True)
    assert {best, worst} <= set(page.heads["decoder"])
    with pytest.raises(ValueError, match=r"only \d of the 8 `heads` fit"):
        view(model, text, tokenizer=tokenizer, max_megabytes=megabytes, heads={0: range(4), 1: range(4)})


@pytest.fixture(scope="module")
def recorded():
    tokenizer = words()
    model, ids = model_for("gpt2", tokenizer), tokenizer([TEXT, TEXT], return_tensors="pt").input_ids

    def log(stats=TOP, passes=1, **options):
        with attnkern.record(model, stats, **({"top_k": 2} if stats == TOP else {}), **options) as found:
            for _ in range(passes):
                model(ids)
        return found

    return log, {"tokenizer": tokenizer, "ids": ids, "row": 0}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda log, given: log("entropy").to_html(**given), "needs 'top_keys' and 'top_weights'"),
        (lambda log, given: log(passes=0).to_html(**given), "the log is empty"),
        (lambda log, given: log(passes=2).to_html(**given), "Choose one with `sequence`"),
        (lambda log, given: log().to_html(**given | {"row": None}), "Choose it with `row`"),
        (lambda log, given: log().to_html(**given | {"row": 2}), "rows 0 to 1"),
        (lambda log, given: log().to_html(**given | {"ids": given["ids"][:, 1:]}), "17 tokens, but the model saw 18"),
        (lambda log, given: log().to_html(**given | {"ids": given["ids"][0]}), "has 1 rows, but the log has 2"),
        (lambda log, given: log().to_html(**given, also=log()), "as `edited`"),
        (lambda log, given: log().to_html(**given, edited=log(layers=[0])), "same layers and heads"),
        (lambda log, given: log().to_html(**given, heads={2: [0]}), "layer 2, head 0, which was not recorded"),
        (lambda log, given: log().to_html(**given, max_megabytes=0.01), "not one head fits"),
        (lambda log, given: log().to_html("no/such/folder.html", **given), "a folder that exists"),
    ],
)
def test_a_log_that_gives_no_page_says_why(call, message, recorded):
    with pytest.raises(ValueError, match=message):
        call(*recorded)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("models"), words()
    for family in ("gpt2", "bert", "marian"):
        for part in (model_for(family, tokenizer), tokenizer):
            part.save_pretrained(folder / family)
    return folder


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", "--generate 3 --knockout cracks"), ("bert", "--by word"), ("marian", "--generate 3")],
)
def test_the_command_writes_a_page(family, options, saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "news.gz").write_bytes(gzip.compress(f"{TEXT}\r\n".encode("utf-8-sig")))
    assert (
        main(["view", "--model", str(saved / family), "news.gz", "--layers=last", "--heads=1.0", *options.split()]) == 0
    )
    assert capsys.readouterr().out == "Page: attention.html\n"
    page = (tmp_path / "attention.html").read_text("utf-8")
    assert ("on news.gz</h1>" in page, '"heads": [[1, 0], ' in page, '" opens."' in page) == (True,) * 3


@pytest.mark.parametrize(
    ("family", "text", "options", "message"),
    [
        ("gpt2", " \n", "", "holds no text"),
        ("gpt2", "The " * 129, "", "more than the 128 tokens that fit. Shorten it, or pass --truncate"),
        ("gpt2", TEXT, "--generate 128", "only 128 positions"),
        ("gpt2", TEXT, "--top-k 33", "at most 32"),
        ("gpt2", TEXT, "--heads 0.4", "layer 0, head 4"),
        ("gpt2", TEXT, "--layers 2", "the layers are 0 to 1"),
        ("gpt2", TEXT, "--knockout tunnel", "not in the text"),
        ("gpt2", TEXT, "--chat", "no chat template"),
        ("gpt2", TEXT, "--target text", "output of an encoder-decoder"),
        ("gpt2", TEXT, "--out text", "which is an input"),
        ("bert", TEXT, "--generate 2", "generates no text"),
    ],
)
def test_the_command_refuses_in_one_line(family, text, options, message, saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(text)
    assert main(["view", "--model", str(saved / family), "text", *options.split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("text", text)]
