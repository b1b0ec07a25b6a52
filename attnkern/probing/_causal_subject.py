"""A decoder-only model in the probe: its prompts, its rules, and the fastest engine that is exact for it."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.errors import InputError, first_line, is_out_of_memory
from attnkern._decoding.behaviour import causal_config_settings
from attnkern._decoding.causal.forward import PackedModel
from attnkern._decoding.causal.prompts import PLACEHOLDER, Template
from attnkern._decoding.causal.rules import read_causal_rules
from attnkern._decoding.layers import decoder_depth, decoder_of, mixes_tokens_elsewhere
from attnkern._decoding.loading import fingerprint, source_limit
from attnkern._decoding.rules import Rules, unused_penalties
from attnkern._decoding.tokens import Encoded
from attnkern._decoding.transfer import upload
from attnkern._decoding.twins import configs, twin
from attnkern._models import patch
from attnkern._models.hf.attention import AttentionCall
from attnkern.corpus.sentences import Line
from attnkern.probing._causal import CausalEngine
from attnkern.probing._engine import Engine, Experiment
from attnkern.probing._options import Options
from attnkern.probing._stepwise import StepwiseEngine, WholeModel
from attnkern.probing._subjects import Subject, check_ids
from attnkern.probing._transformer import logit_error

_USUAL_PROMPT_LIMIT = 2048  # however many positions the model has
_SAMPLE_TOKENS, _SAMPLE_STEPS = 16, 3  # of the text on which an engine is compared with the model


class CausalSubject(Subject):
    default_keys = "sentence"

    def __init__(self, model: Any, tokenizer: Any, options: Options) -> None:
        if options.prefix is not None:
            raise InputError(f"a decoder-only model takes no `prefix`. Put it in `template`, before {PLACEHOLDER}.")
        if options.template is None and not options.chat:
            raise InputError(
                f"a decoder-only model must be told what to do. Give `template`, a prompt that holds {PLACEHOLDER}, "
                "and `chat` if the model was tuned for that."
            )
        if not model.can_generate():
            raise InputError(f"a {type(model).__name__} generates no text. Load the model with AutoModelForCausalLM.")
        template = PLACEHOLDER if options.template is None else options.template
        self._template, self._stop = Template(tokenizer, template, options.chat), options.stop
        self.tokenizer, self.prefix, self.dtype = tokenizer, "", model.dtype
        self.digest, self.settings = fingerprint(model, tokenizer), {"template": template, "chat": options.chat}
        self.unused_penalties = unused_penalties(model.generation_config)
        self.shared_ids = model.get_input_embeddings().weight.shape[0]

        config = model.config.get_text_config(decoder=True)
        positions = getattr(config, "max_position_embeddings", None)
        self.extra_settings = causal_config_settings(config)
        self.rules = read_causal_rules(
            model.generation_config, tokenizer, options.stop, options.max_new_tokens, positions
        )
        # The last token that is generated is never read.
        room = positions - self.rules.max_new_tokens + 1 if positions else None
        self.limit = options.max_source_tokens or min(source_limit(None, room, tokenizer), _USUAL_PROMPT_LIMIT)
        if room is not None and self.limit > room:
            raise InputError(
                f"`max_source_tokens` is {self.limit} and `max_new_tokens` is {self.rules.max_new_tokens}, but the "
                f"model has only {positions} positions for both."
            )
        [sample] = self.sources([Line(0, "A test of the model.")])
        longest = self.limit + self.rules.max_new_tokens - 1
        self.experiment, self.engine = choose_engine(
            model, sample.ids[-_SAMPLE_TOKENS:][:positions], longest, self.rules, options
        )

    def sources(self, lines: Sequence[Line]) -> list[Encoded]:
        found = [self._template.encode(line.text) for line in lines]
        for prompt in found:
            check_ids(prompt.ids, self.shared_ids, "the tokenizer")
        return found

    def shortened(self, line: Line) -> Encoded | None:
        [(ids, sentence)] = self.sources([line])
        end = sentence.stop - (len(ids) - self.limit)
        return Encoded(ids[:end] + ids[sentence.stop :], range(sentence.start, end)) if end > sentence.start else None

    def reference(self, line: Line) -> list[int]:
        if self._stop:
            ids = self._template.continuation(line.text, self._stop[0])
        else:
            ids = [*self._template.continuation(line.text), self.rules.ends[0]]
        check_ids(ids, self.shared_ids, "the tokenizer")
        return ids

    def source_names(self, ids: Sequence[int]) -> list[str]:
        return self.tokenizer.convert_ids_to_tokens(list(ids))


@torch.no_grad()
def choose_engine(
    model: Any, sample: Sequence[int], longest: int, rules: Rules, options: Options
) -> tuple[Experiment, Engine[Any]]:
    """An engine whose logits on `sample` are the model's own. `longest` counts a prompt and its answer together."""
    try:
        patch(twin(model))
    except NotImplementedError as error:
        raise InputError(first_line(error)) from error
    expected = _own_logits(model, sample)
    vocabulary, copy = expected[0].shape[1], twin(model)
    whole = WholeModel(copy, vocabulary, rules.never, options.backend)
    call_layers, head_counts = _attention_calls(whole, sample)
    depth = max(decoder_depth(model.config), max(call_layers) + 1)

    experiment = options.experiment(depth, min(head_counts))
    if not (layers := tuple(layer for layer in experiment.layers if layer in call_layers)):
        raise InputError(f"none of those `layers` has attention. Layers {sorted(set(call_layers))} have.")
    cells = tuple(cell for cell in experiment.cells if cell.layer in layers)
    experiment = dataclasses.replace(experiment, layers=layers, cells=cells)
    every_head = isinstance(options.heads, str | None) and options.heads in (None, "all")  # however many a layer has
    applied = dataclasses.replace(experiment, heads=None) if every_head else experiment

    if mixes_tokens_elsewhere(decoder_of(copy), len(call_layers), decoder_depth(model.config)):
        reason = "it has convolutions or recurrent layers"
    elif longest > (safe := _length_that_changes_attention(model.config.get_text_config(decoder=True))):
        reason = f"its attention changes in a text of over {safe:,} tokens, which `max_source_tokens` allows"
    else:
        try:
            packed = PackedModel(copy, vocabulary, rules.never)
            engine = CausalEngine(packed, call_layers, rules, applied, options.backend)
            if _agrees(engine, sample, expected, model.dtype):
                return experiment, engine
            reason = "its logits would differ"
        except Exception as error:  # the model's code may refuse a batch of single tokens in any way
            if is_out_of_memory(error):
                raise
            reason = first_line(error).removesuffix(".")
    stepwise = StepwiseEngine(whole, call_layers, rules, applied)
    if not _agrees(stepwise, sample, expected, model.dtype):
        raise InputError(
            "the probe's logits differ from this model's own, so it would study another model. "
            "Remove any hooks, adapters or interventions; if there are none, please report this."
        )
    message = "This model's steps cannot run side by side (%s). They will run one at a time, which is far slower."
    logging.getLogger("attnkern.probing").warning(message, reason)
    return experiment, stepwise


def _length_that_changes_attention(config: Any) -> float:
    """Past this, some families read a text's length and not only its tokens' positions. No short sample shows that."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Phi-3
        return rope["original_max_position_embeddings"]
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else math.inf  # Llama 4


def _own_logits(model: Any, sample: Sequence[int]) -> list[Tensor]:
    """At the sample's last steps. With SDPA transformers ignores a cap on the scores, so eager attention counts too."""
    models, ids = [model], upload([sample], model.device)
    if model.config._attn_implementation == "sdpa":
        models.append(twin(model))
        for config in configs(models[1]):
            config._attn_implementation = "eager"
    outputs = (one(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False) for one in models)
    return [output.logits[0, -_SAMPLE_STEPS:].float() for output in outputs]


def _attention_calls(model: WholeModel, sample: Sequence[int]) -> tuple[list[int], list[int]]:
    """The layer and the number of heads of each call in a forward pass."""
    layers: list[int] = []
    heads: list[int] = []

    def note(call: AttentionCall) -> Tensor:
        if call.query.shape[2] != len(sample) or call.key.shape[2] != len(sample):
            raise InputError("this model attends to more than its tokens, so the sentence's keys cannot be told apart.")
        layer = getattr(call.module, "layer_idx", None)
        layers.append(layer if isinstance(layer, int) and layer >= 0 else len(layers))
        heads.append(call.query.shape[1])
        return model.plain_attention(call)

    model.next_logits(sample, attend=note)
    if not layers:
        raise InputError("this model has no attention that text reaches.")
    return layers, heads


def _agrees(engine: Engine[Any], sample: Sequence[int], candidates: Sequence[Tensor], dtype: torch.dtype) -> bool:
    first = len(sample) - len(candidates[0])
    decoder = engine.decoder([sample[: first + 1]])
    found = torch.cat([engine.output.logits(decoder.step([token])).float() for token in sample[first:]])
    return any(logit_error(found, x, dtype) is None for x in candidates)
