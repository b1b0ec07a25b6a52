"""Find `torch.nn.MultiheadAttention` in a model, and turn it into ours."""

from torch import nn

from attnkern.nn._multihead import MultiheadAttention, block_fast_path


def check(model: nn.Module) -> bool:
    """Whether `model` holds any multi-head attention. Raises if one cannot be patched."""
    found = False
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            found = True
            if type(module) is not nn.MultiheadAttention and not isinstance(module, MultiheadAttention):
                raise ValueError(
                    f"{name or 'the model'} is a {type(module).__name__}, a subclass of torch.nn.MultiheadAttention "
                    "that patching would discard; derive it from attnkern.nn.MultiheadAttention instead"
                )
    return found


def patch(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.MultiheadAttention:
            # The object stays, so optimisers, hooks and other references to it remain valid.
            module.__class__ = MultiheadAttention
            block_fast_path(module)
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # the kernels skip padding themselves


def sites(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """(site, module) for each attention of torch's Transformer layers, in order."""
    found: list[tuple[str, nn.Module]] = []
    for name, layer in model.named_modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            parts = {"encoder": layer.self_attn}
        elif isinstance(layer, nn.TransformerDecoderLayer):
            parts = {"decoder": layer.self_attn, "cross": layer.multihead_attn}
        else:
            continue
        for site, module in parts.items():
            if not isinstance(module, nn.MultiheadAttention):
                raise ValueError(f"the {site} attention of {name or 'the model'} is not a MultiheadAttention")
            found.append((site, module))
    return found


def head_count(module: nn.Module) -> int | None:
    return getattr(module, "num_heads", None)
