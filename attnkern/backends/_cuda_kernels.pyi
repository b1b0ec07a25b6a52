from collections.abc import Sequence

from attnkern.backends._native import View

def forward(
    query: View,
    key: View,
    value: View,
    mask: View,
    bias: View,
    map: View,
    permute_seeds: int,
    dropout_seeds: int,
    outputs: list[View],
    sizes: tuple[int, int, int, int, int, int, int],  # B, H, Hk, T, S, D, and Dv or 0
    diagonal: int,
    scale: float,
    dropout_threshold: int,
    dropout_gain: float,
    op: int,
    on_weights: bool,
    compose_heads: Sequence[int],
    kinds: Sequence[int],
    kind_heads: Sequence[int],
    stream: int,
    /,
) -> None: ...
def load_kernels() -> None: ...
