"""The Inseq engine: any of Inseq's methods, one pair at a time, on a twin of the teacher.

The twin shares the teacher's weights, so none of Inseq's hooks reach the caller's model. These faults of Inseq 0.7.1
are worked around:

- It scales Marian's target embeddings twice, and takes them from the source's table.
- It drops the output scaling of a T5 whose output layer is not tied.
- Its `value_zeroing` fails on layers that return a bare tensor.
- Its `layer_integrated_gradients` and `layer_deeplift` never run the baseline, and give zeros.
- It cuts long sources, and drops tokens that read `<pad>`.
"""

import contextlib
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._decoding import twins
from attnkern._decoding.teacher import Teacher
from attnkern._decoding.tokens import Pair
from attnkern._decoding.transfer import Readback
from attnkern._runs.runs import Json, versions
from attnkern.attribution._gradients import pair_hash
from attnkern.attribution._methods import MethodScores


def as_rows(attributions: Tensor, granular: bool) -> Tensor:
    """Inseq's `[source, target, ...]` as `Scores.values`. Axes of layers and heads are averaged."""
    values = attributions.transpose(0, 1)
    return values if granular and values.dim() == 3 else values.reshape(*values.shape[:2], -1).mean(2)


class Inseq:
    def __init__(
        self, teacher: Teacher, methods: Sequence[str], *, steps: int, samples: int, seed: int, options: Json
    ) -> None:
        try:
            import inseq
        except ImportError as error:
            raise InputError(f"`engine` inseq needs Inseq ({error}). Run: pip install 'attnkern[inseq]'") from error
        known = sorted(set(inseq.list_feature_attribution_methods()) - {"dummy"})
        if unknown := [method for method in methods if method not in known]:
            raise InputError(f"Inseq has no method {unknown[0]!r}. It has {', '.join(known)}.")
        self._teacher, self._seed = teacher, seed
        self._models = {method: _load(teacher, method, options.get("target_layer")) for method in methods}
        self._arguments: dict[str, Json] = {}
        for method, model in self._models.items():
            defaults = {"n_steps": steps, "internal_batch_size": 8, "output_encoder_self_scores": False}
            defaults |= {"output_decoder_self_scores": False} | ({"n_samples": samples} if "shap" in method else {})
            accepted = inspect.signature(model.attribution_method.method.attribute).parameters
            self._arguments[method] = {name: x for name, x in (defaults | options).items() if name in accepted}
        used = {name for arguments in self._arguments.values() for name in arguments}
        used |= {"target_layer" for method in methods if method.startswith("layer_")}
        if unused := sorted(set(options) - used):
            raise InputError(f"Inseq's {' and '.join(methods)} cannot use the option {unused[0]!r}.")
        self.settings: Json = {"engine": "inseq", "seed": seed, "options": options, "arguments": self._arguments}
        libraries = versions() | {name: metadata.version(name) for name in ("inseq", "captum")}
        self.environment: Json = {"device": teacher.device.type, "versions": libraries}

    @torch.no_grad()
    def check(self, pair: Pair, readback: Readback | None = None) -> None:
        for model in self._models.values():
            with _current(self._teacher.device):
                batch = model.formatter.prepare_inputs_for_attribution(model, self._encodings(pair))[: len(pair.target)]
                logits = model.get_forward_output(batch, model.attribution_method.forward_batch_embeds).logits[0]
            found = logits.log_softmax(1)[range(len(pair.target)), pair.target]
            self._teacher.check(pair, found, "Use the native engine, or another version of Inseq.", readback)

    def scores(self, pairs: Sequence[Pair]) -> Iterator[MethodScores]:
        from inseq.data.attribution import GranularFeatureAttributionSequenceOutput

        for pair in pairs:
            for method, model in self._models.items():
                with _isolated(pair_hash(pair, self._seed) >> 32, self._teacher.device):
                    output = model.attribution_method.prepare_and_attribute(
                        *self._encodings(pair), show_progress=False, pretty_progress=False,
                        attribution_args=dict(self._arguments[method]),
                    )[0].sequence_attributions[0]  # fmt: skip
                granular = isinstance(output, GranularFeatureAttributionSequenceOutput)
                change = self._teacher.change(pair).cpu() if method == "integrated_gradients" else None
                yield MethodScores(pair, method, as_rows(output.source_attributions.cpu(), granular), change)

    def _encodings(self, pair: Pair) -> tuple[Any, Any]:
        """Inseq gets tokens and not text, which it would cut at the tokenizer's limit and search for `<pad>`."""
        from inseq.data import BatchEncoding

        def encoding(tokens: list[int]) -> Any:
            ids, baseline = torch.tensor([tokens, self._teacher.baseline(tokens)], device=self._teacher.device).split(1)
            names = self._teacher.tokenizer.convert_ids_to_tokens(tokens)
            return BatchEncoding(
                input_ids=ids, attention_mask=torch.ones_like(ids), input_tokens=[names], baseline_ids=baseline
            )

        return encoding(pair.source), encoding([self._teacher.rules.start, *pair.target])


def _load(teacher: Teacher, method: str, target_layer: str | None) -> Any:
    import inseq

    twin = twins.twin(teacher.model, differentiable=True)
    for config in twins.configs(twin):
        config._attn_implementation = "eager"
    encoder, decoder = twin.get_encoder(), twin.get_decoder()
    layer = {}
    if target_layer is not None and method.startswith("layer_"):
        if target_layer not in dict(twin.named_modules(remove_duplicate=False)):
            raise InputError(f"target_layer {target_layer!r} names no module of the teacher.")
        layer["target_layer"] = twin.get_submodule(target_layer)
    elif method == "layer_gradient_x_activation":  # the encoder's output, where Inseq would take the embeddings
        norm = getattr(encoder, "final_layer_norm", getattr(encoder, "layer_norm", None))
        layer["target_layer"] = encoder.layers[-1] if norm is None else norm
    elif method.startswith("layer_"):  # Inseq's default is the shared table, which the encoder may never call
        layer["target_layer"] = encoder.embed_tokens
    with _current(teacher.device):
        model = inseq.load_model(twin, method, tokenizer=teacher.tokenizer, device=teacher.device.type, **layer)
    if hasattr(twin.config, "scale_decoder_outputs"):  # Inseq turns it off in a T5 whose output layer is not tied
        twin.config.scale_decoder_outputs = teacher.model.config.scale_decoder_outputs
    model.pad_token = None  # one pair has no padding, and Inseq drops every token that looks like it
    # Inseq embeds the target with the source's table, and scales it although Marian's decoder will do so too.
    model.decoder_int_embeds = types.SimpleNamespace(indices_to_embeddings=decoder.embed_tokens)
    if hasattr(decoder, "embed_scale"):
        decoder.embed_scale = 1.0
    if method.startswith("layer_"):
        # Inseq runs the source's ids whatever ids Captum passes, so the baseline is the source and the map is zeros.
        forward = model.forward
        model.forward = lambda ids, embedded_target, source, *rest: forward(ids, embedded_target, ids, *rest)
    if method == "value_zeroing":
        accept_bare_outputs(model.attribution_method.method)
    return model


def accept_bare_outputs(zeroing: Any) -> None:
    """Inseq's value zeroing takes a layer's output for a tuple, which in Marian and BART it no longer is."""
    make_hook = zeroing.get_states_extract_and_patch_hook

    def make_lenient_hook(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        hook = make_hook(*args, **kwargs)
        return lambda module, x, y: hook(module, x, (y,))[0] if isinstance(y, Tensor) else hook(module, x, y)

    zeroing.get_states_extract_and_patch_hook = make_lenient_hook


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Inseq takes `"cuda"` and refuses `"cuda:1"`, so it can only be sent to a card by making that the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def _isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators that Captum draws from. Then put them back, and the trace function that Inseq sets."""
    state, trace = np.random.get_state(), sys.gettrace()
    with _current(device), torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting forward, backward hooks")
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            sys.settrace(trace)
            np.random.set_state(state)
