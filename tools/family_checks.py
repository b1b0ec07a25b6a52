"""Hold one Hugging Face model to "matches eager, with right sites", or to "refused with its reason, and unchanged".

What is expected comes from running the model, and never from attnkern's own account of its sites and layers.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.testing import assert_close

import attnkern
from attnkern._models import operands
from attnkern._models.hf import attention as _attention
from attnkern._models.hf import shortcuts
from tools.toy_models import SOURCE_LENGTH, inputs

CLOSE = {"atol": 1e-4, "rtol": 1e-4}  # float32 rounding through a whole model
WEIGHTS = ("attentions", "encoder_attentions", "decoder_attentions", "cross_attentions")
POSITION_REFUSALS = (
    "has no attention at", "in one softmax", "stacks of", "cannot tell which positions", "more than once", "may run any"
)  # fmt: skip


def check(eager: Any) -> tuple[str, str]:
    """The verdict, "matches" or "refused", and then the sites or the reason. Raises if neither is true."""
    model = copy.deepcopy(eager)
    before = _state(model)
    try:
        attnkern.patch(model)
    except NotImplementedError as refusal:
        assert _state(model) == before, "the refusal changed the model"
        assert torch.equal(_output(model), _output(eager)), "the refusal changed the output"
        return "refused", str(refusal).rpartition(": ")[2].replace(type(model).__name__, "it")

    for padded in (True, False):
        _check_same(functools.partial(_output, padded=padded), model, eager)
    _check_weights(model, eager)
    _check_generation(model, eager)
    _check_keywords(model)
    _check_positions(model)
    _check_packing(model)
    _check_unpatched(eager, model)
    return "matches", _check_sites(model)


def _check_same(run: Callable[[Any], Tensor], model: Any, eager: Any) -> None:
    """As eager attention, or as SDPA where transformers' own two differ.

    They do where a recurrent layer reads left padding, which has no key to attend to, and where a model builds no mask.
    """
    found = run(model)
    if not torch.allclose(found, run(eager), **CLOSE):
        sdpa = copy.deepcopy(eager)
        sdpa.set_attn_implementation("sdpa")
        assert_close(found, run(sdpa), **CLOSE)


def _state(model: nn.Module) -> list[Any]:
    configs = (getattr(module, "config", None) for module in model.modules())
    return [*map(type, model.modules()), *((id(x), getattr(x, "_attn_implementation", None)) for x in configs)]


@torch.no_grad()
def _output(model: Any, padded: bool = True) -> Tensor:
    """Without the padded positions, which may differ."""
    given = inputs(model, padded)
    output, mask = model(**given)[0], given.get("decoder_attention_mask", given.get("attention_mask"))
    return output[mask.bool()] if mask is not None and output.shape[:2] == mask.shape else output


def _check_weights(model: Any, eager: Any) -> None:
    """The returned weights, and the gradient at them."""
    results = []
    for each in (model, eager):
        unpadded = {name: torch.ones_like(x) if "mask" in name else x for name, x in inputs(each).items()}
        output = each(**unpadded, output_attentions=True)
        weights = {name: [x for x in output.get(name) or () if x is not None] for name in WEIGHTS}
        tracked = [x for found in weights.values() for x in found if x.requires_grad]
        loss = output[0].float().sin().mean()
        results.append((weights, torch.autograd.grad(loss, tracked, allow_unused=True) if tracked else ()))
    assert_close(results[0][0], results[1][0], **CLOSE)
    for ours, theirs in zip(results[0][1], results[1][1], strict=True):
        if theirs is not None:  # some models return a view that is off the path to their output
            assert ours is not None, "the weights have no gradient"
            assert_close(ours, theirs, rtol=0, atol=CLOSE["rtol"] * theirs.abs().max().item())


def _check_generation(model: Any, eager: Any) -> None:
    """With a cache, where the eager toy can generate at all."""
    prompts = {name: x for name, x in inputs(eager).items() if not name.startswith("decoder_")}
    if not getattr(eager.config, "is_encoder_decoder", False):
        prompts["attention_mask"] = prompts["attention_mask"].flip(1)
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}

    def logits(each: Any) -> Tensor:
        return torch.stack(each.generate(**prompts, **options).logits)

    try:
        logits(eager)
    except Exception:
        return
    _check_same(logits, model, eager)


@torch.no_grad()
def _check_positions(model: Any) -> None:
    """In cached generation, an edit of one query lands on that token, and `record` puts it there too. Or they raise."""
    prompt = {name: x[:1] for name, x in inputs(model, padded=False).items() if not name.startswith("decoder_")}
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "use_cache": True}
    try:
        length = model.generate(**prompt, **options).shape[1] - 1
    except Exception:
        return
    queries = torch.arange(length)[None] == length - 2  # the token of the last step but one
    edit = attnkern.Counterfactual("zero_out", queries=queries)
    for site in ("decoder", "cross"):
        try:
            with attnkern.intervene(model, edit, site), _watching() as calls:
                model.generate(**prompt, **options)
            with attnkern.intervene(model, edit, site), attnkern.record(model, "weights", site) as log:
                model.generate(**prompt, **options)
        except (ValueError, NotImplementedError) as refusal:
            if not any(sign in str(refusal) for sign in POSITION_REFUSALS):
                raise
            continue
        if not log:  # text alone does not reach this site
            continue
        # The last row of a call is its step's token. A module may attend several times in a step.
        last_rows: dict[nn.Module, list[bool]] = {}
        for module, weights in calls:
            last_rows.setdefault(module, []).append(not weights[:, :, -1].any())
        changed = [rows for rows in last_rows.values() if any(rows)]
        assert changed, f"an edit of one query at site={site!r} changes nothing"
        for rows in changed:
            assert rows == [step == 1 for step in range(3) for _ in range(len(rows) // 3)], (
                f"{site} edits another query"
            )
        for recorded in (found for sequence in log.sequences for found in sequence.values()):
            emptied = (recorded.weights == 0).all(3).all(1)[0]
            assert torch.equal(emptied, queries[0, recorded.positions]), f"site={site!r} records another query"


@torch.no_grad()
def _check_keywords(model: Any) -> None:
    for keyword in ("counterfactual", "compose", "attribution"):
        try:
            model(**inputs(model), **{keyword: torch.ones(2, 1, SOURCE_LENGTH)})
        except (TypeError, ValueError):
            continue
        raise AssertionError(f"{keyword}= is ignored")


@torch.no_grad()
def _check_packing(model: Any) -> None:
    """No query of one packed sequence has weight on a key of the other, or the call is refused."""
    given = {name: x[:1] for name, x in inputs(model, padded=False).items()}
    ends = torch.tensor([0, 3, SOURCE_LENGTH], dtype=torch.int32)
    if "position_ids" in inspect.signature(model.forward).parameters:
        given["position_ids"] = torch.cat([torch.arange(3), torch.arange(5)])[None]
    with _watching() as calls:
        try:
            model(**given, cu_seq_lens_q=ends, cu_seq_lens_k=ends, max_length_q=5, max_length_k=5)
        except (TypeError, ValueError):
            return
    assert not any(x[..., 3:, :3].any() or x[..., :3, 3:].any() for _, x in calls), "packed sequences are mixed"


@torch.no_grad()
def _check_unpatched(eager: Any, patched: Any) -> None:
    """On the model's own attention, `record` changes no bit, an edit of one head does what it does once the model is
    patched, and `output_projection` is the layer that the recorded outputs go into. Or they raise."""
    plain, edit, state = _output(eager, False), attnkern.Counterfactual("only_max", heads=[0]), _state(eager)
    for site in ("encoder", "decoder", "cross"):
        seen: list[tuple[Any, Tensor]] = []
        try:
            with attnkern.intervene(eager, edit, site), attnkern.intervene(patched, edit, site):
                assert_close(_output(eager, False), _output(patched, False), **CLOSE)
            with contextlib.ExitStack() as stack:
                log = stack.enter_context(attnkern.record(eager, ["entropy", "output"], site))
                for layer in (x for x in eager.modules() if getattr(getattr(x, "weight", None), "ndim", 0) == 2):
                    stack.enter_context(
                        layer.register_forward_pre_hook(lambda x, args, into=seen: into.append((x, *args[:1])))
                    )
                assert torch.equal(_output(eager, False), plain), f"record changes the output at site={site!r}"
            if not log:  # a tower that text does not reach
                continue
            layer, found = next(iter(log.sequences[0].items()))
            weight = attnkern.output_projection(eager, layer, site).flatten(0, 1)
        except (ValueError, NotImplementedError) as refusal:
            if not any(sign in str(refusal) for sign in (*POSITION_REFUSALS, "output projection", "shares attention")):
                raise
            continue
        assert found.output is not None
        given = found.output.transpose(1, 2).flatten()
        readers = [
            x.weight
            for x, *args in seen
            if args and torch.is_tensor(args[0]) and torch.equal(args[0].flatten().to(given.dtype), given)
        ]
        assert any(torch.equal(weight, x) or torch.equal(weight, x.T) for x in readers), (
            f"{site} has another projection"
        )
    assert _state(eager) == state, "a block changed the model"


@contextlib.contextmanager
def _watching() -> Iterator[list[tuple[nn.Module, Tensor]]]:
    """Each module that calls the kernels, with the weights that it applies."""
    calls = []

    def attention(query: Tensor, key: Tensor, value: Tensor, dropout_p: float, **options: Any) -> Tensor:
        caller: Any = inspect.currentframe()
        while caller.f_code is not _attention.attend.__code__:
            caller = caller.f_back
        calls.append((caller.f_locals["module"], attnkern.attention_weights(query, key, **options)))
        return attnkern.attention(query, key, value, dropout_p=dropout_p, **options)

    with (
        mock.patch.object(_attention, "attention", attention),
        mock.patch.object(operands, "attention", attention),
        mock.patch.object(shortcuts, "take", return_value=None),  # or later layers would go round this function
    ):
        yield calls


@torch.no_grad()
def _check_sites(model: Any) -> str:
    """`zero_out` at a site empties just the calls whose weights have that site's shape."""
    given = inputs(model, padded=False)
    with _watching() as calls:
        model(**given)
    assert calls, "no attention reaches the kernels"
    seen = [_site(model, weights) for _, weights in calls]
    modules = [module for module, _ in calls]
    found = []
    for site in ("encoder", "decoder", "cross"):
        if site not in seen:
            continue
        try:
            with attnkern.intervene(model, "zero_out", site), _watching() as calls:
                model(**given)
        except ValueError as refusal:
            if "in one softmax" not in str(refusal):
                raise
            found.append(f"{site} (merged)")
            continue
        assert [not x.any() for _, x in calls] == [x == site for x in seen], f"site={site!r} hits other attention"
        count = len({module for module, x in zip(modules, seen, strict=True) if x == site})
        found.append(site + _check_layers(model, given, site, count))
    return ", ".join(found)


def _site(model: Any, weights: Tensor) -> str:
    rows, keys = weights.shape[-2:]
    if "decoder_input_ids" in inputs(model):  # the source and the target differ in length
        return "encoder" if rows == SOURCE_LENGTH else "cross" if keys == SOURCE_LENGTH else "decoder"
    if rows != keys:
        return "cross"
    # CLIP's text tower is causal, and an encoder all the same.
    return "encoder" if weights.triu(1).any() or model.config.model_type == "clip_text_model" else "decoder"


def _check_layers(model: Any, given: dict[str, Tensor], site: str, count: int) -> str:
    """`layers=[n]` leaves the hidden states alone up to layer `n`, and changes its output. Returns a remark."""

    def hidden_states() -> Any:
        output = model(**given, output_hidden_states=True)
        return output.get("encoder_hidden_states" if site == "encoder" else "decoder_hidden_states") or output.get(
            "hidden_states"
        )

    plain, refusals = hidden_states(), []
    assert plain, "the model returns no hidden states"
    per_state = max(1, count // (len(plain) - 1))  # LongCat-Flash counts two layers for each hidden state
    depth = (len(plain) - 1) * per_state
    for layer in (*range(min(depth, 4)), -1):
        try:
            with attnkern.intervene(model, "zero_out", site, layers=[layer]):
                changed = [not torch.equal(x, y) for x, y in zip(hidden_states(), plain, strict=True)]
        except ValueError as refusal:
            refusals.append(str(refusal))
            continue
        assert True in changed, f"{site} layer {layer} changes nothing"
        assert changed.index(True) == layer % depth // per_state + 1, f"{site} layer {layer} is another"
    remarks = {"has no attention": " (some layers)", "shares attention": " (shared)", "stacks of": " (by part)"}
    assert all(any(sign in refusal for sign in remarks) for refusal in refusals), refusals
    return "".join(remark for sign, remark in remarks.items() if any(sign in refusal for refusal in refusals))
