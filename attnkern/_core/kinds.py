"""The one table of counterfactuals. Every backend reads here what a kind needs computed."""

from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    scores: bool = False  # its weights depend on the scores
    score_gradient: bool = False  # and have a derivative in them
    top: bool = False  # it treats the top key apart
    softmax_output: bool = False  # its weights are a softmax, each at its own key
    derangement: bool = False  # its weights are a softmax, each moved to another key
    counts: bool = False  # it needs the number of allowed keys, or the last of them
    value_sum: bool = False  # it needs the sum of their values


# A call names a kind by its place here. The native kernels' `Kind` is built from this list.
TABLE = (
    Kind("plain", scores=True, score_gradient=True, softmax_output=True),
    Kind("random_permute", scores=True, score_gradient=True, derangement=True),
    Kind("uniform", counts=True, value_sum=True),
    Kind("zero_out_max", scores=True, score_gradient=True, top=True, softmax_output=True),
    Kind("zero_out"),
    Kind("last_state", counts=True),
    Kind("only_max", scores=True, top=True),
    Kind("keep_max_uniform", scores=True, score_gradient=True, top=True, counts=True, value_sum=True),
)
KINDS = tuple(kind.name for kind in TABLE)
