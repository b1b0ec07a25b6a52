"""How far two methods' maps of one pair agree on which source tokens mattered to each target token."""

import numpy as np

TOP = 3
_MOST_SIGNS = 1 << 22  # in memory at a time


def agreement(maps: np.ndarray) -> np.ndarray:
    """`[2, measure, method, method]` from `[method, target, source]`: sums over the rows, and how many were counted.

    The measures are Kendall's τ-b, the top-3 overlap, and the overlap that chance would give. A row is counted for two
    methods if neither is constant in it, and for the overlaps only if the source has more than three tokens.
    """
    methods, rows, columns = maps.shape
    parts = min(rows, -(-methods * rows * columns**2 // _MOST_SIGNS))
    return np.sum([_of_rows(part) for part in np.array_split(maps.swapaxes(0, 1), parts)], axis=0)


def _of_rows(rows: np.ndarray) -> np.ndarray:
    """`rows` is `[target, method, source]`."""
    columns = rows.shape[2]
    above = rows[..., None, :] > rows[..., None]  # [target, method, i, j]: token j outranks token i
    signs = (above.astype(np.float32) - above.swapaxes(2, 3)).reshape(*rows.shape[:2], -1)
    # Twice the concordant pairs less the discordant ones. On the diagonal, that is twice the pairs that are not tied.
    products = (signs @ signs.swapaxes(1, 2)).astype(np.float64)
    untied = np.sqrt(np.diagonal(products, axis1=1, axis2=2))
    scale = untied[:, :, None] * untied[:, None]
    counted = scale > 0
    tau = products / np.where(counted, scale, 1)

    # Each token's chance of being among the top three, if ties are broken at random.
    higher = above.sum(3)
    among = np.clip((TOP - higher) / (columns - higher - above.sum(2)), 0, 1)
    overlap = among @ among.swapaxes(1, 2) / TOP

    counts = np.stack([counted, *[counted & (columns > TOP)] * 2])
    values = np.stack([tau, overlap, np.full_like(tau, TOP / columns)])
    return np.stack([(values * counts).sum(1), counts.sum(1)])
