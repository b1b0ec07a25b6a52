"""`view`: one recorded pass without an edit, and one with it."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnkern._core import group_edits
from attnkern._core.errors import InputError, check_choices, check_counts, first_line
from attnkern._core.selection import Selection, select_indices
from attnkern._core.stats import MOST_TOP_KEYS
from attnkern._decoding.loading import evaluating
from attnkern._models import AttentionLog, intervene, record
from attnkern._tokens import token_pieces
from attnkern._viewer import MAX_MEGABYTES, ViewerPage, check_output, map_groups
from attnkern.viewing._inputs import GivenText, Sequences, open_model, read, sequences


def view(
    model: Any,
    text: GivenText,
    out: str | os.PathLike[str] | None = None,
    *,
    tokenizer: Any = None,
    target: GivenText | None = None,
    generate: int | None = None,
    chat: bool = False,
    truncate: bool = False,
    knockout: str | None = None,
    edit: Any = None,
    layers: Selection = None,
    heads: Mapping[int, Sequence[int]] | None = None,
    top_k: int = 8,
    by: str = "sentence",
    max_megabytes: float = MAX_MEGABYTES,
    device: str | None = None,
    dtype: str | None = None,
) -> ViewerPage:
    """Run a model on one text, and make a page of its raw and its norm-weighted attention.

    Args:
        model: a hub name, a folder or a loaded Hugging Face model: a decoder, an encoder or an encoder-decoder.
        text: the text itself, or the `Path` of a file that holds it.
        out: the file to write. Without one, the page is only returned.
        tokenizer: by default the model's.
        target: an encoder-decoder's output, given as `text` is. By default the model writes its own, greedily.
        generate: at most this many tokens for the model to write. An encoder-decoder's default is 256.
        chat: make the text a user's message in the tokenizer's chat template.
        truncate: cut a text that the model has no room for, in place of refusing it.
        knockout: adds a run in which no other token attends to this part of the text, wherever it occurs.
        edit: adds a run under `intervene(model, edit)`. Both runs read the same tokens.
        layers: those to record, such as `"0,2-4"`. By default all.
        heads: by layer, those that the page must hold in full.
        top_k: how many keys are kept for each token, up to 32.
        by: what the map's rows and columns are: `"sentence"`, `"line"` or `"word"`.
        max_megabytes: the page's largest size.
        device: with `dtype`, for a model that is given by name.

    Raises:
        ValueError: for a model, a text or a setting that cannot be used. The message says why.
    """
    check_counts(generate=generate, top_k=top_k)
    check_choices(by=(by, ("sentence", "line", "word")))
    check_output(out, max_megabytes)
    if top_k > MOST_TOP_KEYS:
        raise InputError(f"`top_k` is {top_k}, and may be at most {MOST_TOP_KEYS}.")
    if out is not None and any(
        isinstance(x, os.PathLike) and Path(x).resolve() == Path(out).resolve() for x in (text, target)
    ):
        raise InputError(f"`out` is {out}, which is an input. Name another file.")
    whole, output = read(text, "text"), None if target is None else read(target, "target")
    name, model, tokenizer = open_model(model, tokenizer, device, dtype)
    sites = {site: _layers(model, site, layers) for site in _sites(model)}
    _check_heads(model, heads or {}, sites)

    with torch.no_grad(), evaluating(model), _explaining_refusals(name):
        given = sequences(model, tokenizer, whole, output, generate, chat, truncate)
        edits = [] if edit is None else [edit]
        if knockout is not None:
            edits.append(_knockout(tokenizer, given, knockout))
        groups = [None if x is None else map_groups(tokenizer, x[0], by)[None] for x in given[:2]]
        first, *others = _recorded(model, given, sites, groups, top_k, [])
        edited = _recorded(model, given, sites, groups, top_k, edits) if edits else []
    kind = "attention" if len(others) >= len(sites) else "raw attention"
    subject = "" if isinstance(text, str) or Path(text) == Path("-") else f" on {Path(text).name}"
    return first.to_html(
        out, tokenizer=tokenizer, ids=given.ids, source_ids=given.source_ids, also=others, edited=edited, heads=heads,
        title=f"The {kind} of {name}{subject}", max_megabytes=max_megabytes,
    )  # fmt: skip


@contextlib.contextmanager
def _explaining_refusals(name: str) -> Iterator[None]:
    """A block raises this for a kind of attention that it cannot serve."""
    try:
        yield
    except NotImplementedError as error:
        raise InputError(f"cannot view {name}: {first_line(error)}") from error


def _sites(model: Any) -> list[str | None]:
    return ["cross", "encoder", "decoder"] if model.config.is_encoder_decoder else [None]


def _size(model: Any, site: str | None, what: str) -> int:
    """The number of `layers` or of `attention_heads`. An encoder-decoder's usual names are those of its encoder."""
    config = model.config.get_text_config()
    names = [f"decoder_{what}", f"num_decoder_{what}"] if site in ("cross", "decoder") else []
    names.append("num_hidden_layers" if what == "layers" else "num_attention_heads")
    return next(count for name in names if (count := getattr(model.config, name, None) or getattr(config, name, None)))


def _layers(model: Any, site: str | None, layers: Selection) -> Sequence[int] | None:
    return None if layers is None else select_indices("layers", layers, _size(model, site, "layers"))


def _check_heads(
    model: Any, heads: Mapping[int, Sequence[int]], sites: Mapping[str | None, Sequence[int] | None]
) -> None:
    """The page checks this too, but only after the model has run."""
    for layer, head in ((layer, head) for layer, some in dict(heads).items() for head in some):
        if not any(
            layer in (chosen or range(_size(model, site, "layers")))
            and 0 <= head < _size(model, site, "attention_heads")
            for site, chosen in sites.items()
        ):
            raise InputError(f"`heads` names layer {layer}, head {head}, which the model or `layers` does not have.")


def _knockout(tokenizer: Any, given: Sequences, phrase: str) -> Any:
    """In an encoder-decoder it is the decoder that may not look. Otherwise the phrase may still look at itself."""
    ids = given.ids[0, : given.read] if given.source_ids is None else given.source_ids[0]
    pieces = token_pieces(tokenizer, ids.tolist())
    ends = torch.tensor(list(itertools.accumulate(map(len, pieces))))
    starts, keys = torch.nn.functional.pad(ends[:-1], (1, 0)), torch.zeros(1, len(pieces), dtype=torch.bool)
    for found in re.finditer(re.escape(phrase.strip()), "".join(pieces)) if phrase.strip() else ():
        # A token that adds no text is the first part of the character after it, unless it is a special one.
        keys |= (starts < found.end()) & ((ends > found.start()) | (starts == found.start()))
    keys &= ~torch.isin(ids.cpu(), torch.tensor(tokenizer.all_special_ids, dtype=torch.long))
    if not keys.any():
        raise InputError(f"`knockout` is {phrase!r}, which is not in the text as the tokenizer spells it.")
    return group_edits.knockout(~keys if given.source_ids is None else None, keys)


def _recorded(
    model: Any,
    given: Sequences,
    sites: Mapping[str | None, Sequence[int] | None],
    groups: Sequence[Tensor | None],
    top_k: int,
    edits: Sequence[Any],
) -> list[AttentionLog]:
    """For each site: the raw weights, the norm-weighted ones, and the sum of each row of those."""
    ids, logs = given.ids[:, : given.read], []
    network = model.base_model  # a long text's logits would take more memory than all the rest
    with contextlib.ExitStack() as blocks:
        for edit in edits:
            blocks.enter_context(intervene(network, edit))
        for site, layers in sites.items():
            of_queries = groups[1] if site == "encoder" else groups[0]
            of_keys: Any = groups[1] if site in ("encoder", "cross") else of_queries
            top = ["top_keys", "top_weights", "pooled"]
            options = {"top_k": top_k, "groups": of_keys, "query_groups": of_queries}
            logs.append(blocks.enter_context(record(network, [*top, "entropy"], site, layers, **options)))
            # A model that gates or normalises its heads' outputs has no norm-weighted attention.
            with contextlib.suppress(NotImplementedError):
                for stats, given_too in ((top, options), (["mass"], {"groups": of_keys * 0})):
                    logs.append(
                        blocks.enter_context(record(network, stats, site, layers, key_weights="norm", **given_too))
                    )
        if given.source_ids is None:
            network(input_ids=ids, use_cache=False)
        else:
            network(input_ids=given.source_ids, decoder_input_ids=ids, use_cache=False)
    return logs
