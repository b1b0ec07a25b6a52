import copy

import pytest
import torch
from torch.testing import assert_close

import attnkern
from tests.models import CAUSAL, FAMILIES, SEQ2SEQ, batch, build, prompts, unpadded

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def pair(family, **settings):
    eager = build(family, **settings)
    return eager, attnkern.patch(copy.deepcopy(eager))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_eager(family):
    eager, patched = pair(family)
    inputs = batch(family)
    assert_close(unpadded(patched(**inputs).logits, inputs), unpadded(eager(**inputs).logits, inputs), **CLOSE)


@pytest.mark.parametrize("family", SEQ2SEQ + CAUSAL)
@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"num_beams": 3, "num_return_sequences": 2}, {"cache_implementation": "static"}],
    ids=["dynamic", "no_cache", "beams", "static"],
)
def test_generation_matches_eager(family, options):
    options = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "return_dict_in_generate": True,
        "output_logits": True,
        **options,
    }
    expected, found = (model.generate(**prompts(family), **options) for model in pair(family))
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, **CLOSE)
