"""Cached generation of a toy model, and the one uncached pass that should give the same."""

import torch

from attnkern._models.hf.sites import attention_modules
from tests.models import prompts

PROMPT, STEPS = 7, 4
LENGTH = PROMPT + STEPS - 1  # of what a decoder-only model reads: the last token is never fed back


def flags(*rows, length=None):
    """Bool `[len(rows), length]`, true at each row's columns."""
    result = torch.zeros(len(rows), length or max(map(max, rows)) + 1, dtype=torch.bool)
    for row, columns in zip(result, rows, strict=True):
        row[list(columns)] = True
    return result


def modules_of(model, site):
    return list(attention_modules(model, site).values())


def generate(model, family, **options):
    """The logits `[B, STEPS, vocabulary]`, and the arguments of the uncached pass. Two sentences, one padded."""
    inputs = prompts(family, (PROMPT, 5))
    steps = {"max_new_tokens": STEPS, "min_new_tokens": STEPS, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**inputs, **steps, **options, no_repeat_ngram_size=1)  # equal tokens would hide an edit
    ids = output.sequences[:, :-1]
    inputs = {name: x.repeat_interleave(len(ids) // 2, 0) for name, x in inputs.items()}
    if model.config.is_encoder_decoder:
        whole = {**inputs, "decoder_input_ids": ids}
    else:
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, STEPS - 1), value=1)
        whole = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    return torch.stack(output.logits, 1), {**whole, "use_cache": False}
