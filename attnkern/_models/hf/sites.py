"""Find the attention modules of a Hugging Face model, and say where each one sits."""

import functools
import itertools
import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from attnkern._models import sites as _layers
from attnkern._models.hf import source
from attnkern._models.hf.families import INTERFACE
from attnkern._models.sites import LISTS, MERGED, Placement

# The arguments by which an attention module, or a layer, can be handed a sequence other than its queries'.
_OTHER_SEQUENCE = re.compile(
    r"keys?|encoder_outputs?|(key_value|kv|encoder|cross|cross_attention|context|memory|source)((_hidden)?_states)?"
)
# In a class with other conventions, a module's name says that any argument but these may be such a sequence.
_NAMED_CROSS = re.compile(r"encoder_attn|EncDecAttention|cross_?att(n|ention)")
_NO_SEQUENCE = re.compile(r"mask|cache|past|pos|bias|output_")


def attention_modules(model: nn.Module, site: str, layers: _layers.Layers = None) -> dict[int, nn.Module]:
    """The attention modules at `site` in `layers`, by their rank among all those of the site."""
    found, owner = places(model), type(model).__name__
    chosen = _layers.select(found, site, layers, owner)
    return {rank: x for rank, x in enumerate(_layers.select(found, site, None, owner)) if x in chosen}


def sites(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """(site, module) for each attention module, in order."""
    return list(dict.fromkeys((place.site, place.module) for place in places(model)))


def places(model: nn.Module) -> list[Placement]:
    """In order. `layer_idx` is no guide: most encoders leave it unset."""
    found = []
    for path, module in model.named_modules(remove_duplicate=False):
        if uses_interface(module):
            # Only what is within a Hugging Face model counts: a user may call a whole BART their "decoder".
            line = list(_layers.lineage(model, path).items())
            first = next((index for index, (_, x) in enumerate(line) if isinstance(x, PreTrainedModel)), 0)
            found.append(_place(line[first:]))
    # Whatever its arguments are called, a layer's other attention is cross-attention if one is causal.
    causal = {place.layer for place in found if place.layer and place.site == "decoder" and _is_causal(place.module)}
    return [
        place._replace(site="cross") if place.layer in causal and not _is_causal(place.module) else place
        for place in found
    ]


def _place(line: list[tuple[str, nn.Module]]) -> Placement:
    """`line` holds (path, module) from a model down to one of its attention modules."""
    path, module = line[-1]
    lists = [index for index, (_, x) in enumerate(line) if isinstance(x, LISTS)]
    if not lists:
        return Placement(_site(line), module, path, None, None)
    (stack, entries), (_, owner) = line[lists[0]], line[lists[0] - 1]
    assert isinstance(entries, LISTS)
    number = list(entries._modules).index(_name(line[lists[0] + 1][0]))
    # ALBERT has one entry, which it picks for each of its layers in turn.
    depth = getattr(getattr(module, "config", None), "num_hidden_layers", None)
    if not (isinstance(depth, int) and depth > len(entries) and source.is_indexed_only(owner, _name(stack))):
        depth = len(entries)
    return Placement(_site(line), module, path, line[lists[-1] + 1][0], stack, number, depth, depth > len(entries))


def _site(line: list[tuple[str, nn.Module]]) -> str:
    module = line[-1][1]
    if getattr(module, "is_cross_attention", False):
        return "cross"
    if _is_handed_another_sequence(line):
        own = source.parameters(module)[0]
        both = any(source.concatenates(module, INTERFACE, own, other) for other in _other_sequences(module))
        return MERGED if both else "cross"
    # The first half of an encoder-decoder is its encoder, even where that is causal.
    if any(_name(path) == "encoder" and _has_decoder(x) for (_, x), (path, _) in itertools.pairwise(line)):
        return "encoder"
    return "decoder" if _is_causal(module) or _is_in_decoder(line) else "encoder"


def _has_decoder(model: nn.Module) -> bool:
    """One with attention: many models call their output layer so."""
    decoder = getattr(model, "decoder", None)
    return isinstance(decoder, nn.Module) and any(map(uses_interface, decoder.modules()))


def _is_in_decoder(line: list[tuple[str, nn.Module]]) -> bool:
    """For a module that does not call itself causal."""
    module, roles = line[-1][1], {_name(path) for path, _ in line[1:-1]}
    # Some decoders are not causal, as DETR's, and only their model says what they are.
    if getattr(module, "is_decoder", False) or "decoder" in roles:
        return True
    # Doge's modules leave it all to the mask. PaliGemma's is causal after the prompt. CLIP's text tower is an encoder.
    stack = next((x for _, x in reversed(line) if isinstance(x, PreTrainedModel)), module)
    causal_mask = source.uses(stack, "create_causal_mask") and not source.uses(stack, "create_bidirectional_mask")
    return causal_mask and (not hasattr(module, "is_causal") or "language_model" in roles)


def _is_handed_another_sequence(line: list[tuple[str, nn.Module]]) -> bool:
    """Follows the argument up to the layer: one class often serves both sites, and only its caller knows which."""
    callee = line[-1][1]
    slots = _other_sequences(callee)
    if not slots and any(_NAMED_CROSS.fullmatch(_name(path)) for path, _ in line[1:]):
        slots = [name for name in source.parameters(callee)[1:] if not _NO_SEQUENCE.search(name)]
    for (path, _), (_, parent) in itertools.pairwise(reversed(line)):
        if not slots or isinstance(parent, LISTS):
            break
        names = source.parameters(callee)
        if calls := source.calls(parent, _name(path), names):
            passed = {x[slot] for x in calls for slot in slots if x.get(slot) not in (None, "None", x.get(names[0]))}
            slots = [name for name in source.parameters(parent) if name in passed]
            if passed and not slots and not (slots := _other_sequences(parent)):
                return True  # the parent makes that sequence, and not from one that it may be handed
            callee = parent
        elif _is_causal(line[-1][1]):
            return False
        elif len(source.parameters(parent)) > 1:  # a layer without source, and no wrapper that passes all on
            callee, slots = parent, _other_sequences(parent)
    return bool(slots)


def _other_sequences(module: nn.Module) -> list[str]:
    return [name for name in source.parameters(module)[1:] if _OTHER_SEQUENCE.fullmatch(name)]


def _is_causal(module: nn.Module) -> bool:
    return bool(getattr(module, "is_causal", False))


def _name(path: str) -> str:
    return path.rpartition(".")[2]


def uses_interface(module: nn.Module) -> bool:
    """Whether a method of `module` looks its attention function up in `AttentionInterface`."""
    kind: Any = type(module)
    return _uses_interface(kind)


@functools.cache
def _uses_interface(kind: type) -> bool:
    return any(source.methods(kind, INTERFACE)) and not hasattr(kind, "from_pretrained")


def head_count(module: nn.Module) -> int | None:
    for owner in (module, getattr(module, "config", None)):
        for name in ("num_heads", "n_heads", "num_attention_heads"):
            if isinstance(count := getattr(owner, name, None), int):
                return count
    return None
