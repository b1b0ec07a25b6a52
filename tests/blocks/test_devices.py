"""Models that span devices, and continuous batching."""

import os
import subprocess
import sys

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import attnkern
from tests.blocks import ranks
from tests.models import CLOSE, build


@pytest.mark.slow
def test_two_ranks_give_what_one_process_does(tmp_path):
    model = build("llama")
    model.save_pretrained(tmp_path)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run(
        [*torchrun, "-m", ranks.__name__, tmp_path],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    expected = ranks.results(model)
    for first, second in zip(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)), strict=True):
        assert [name for name in first if name.startswith("mass")] == ["mass 0.0", "mass 1.1"]
        assert_close({**first, **second}, expected, **CLOSE)
        assert_close({**second, **first}, expected, **CLOSE)


def test_a_device_map_that_offloads_a_layer(tmp_path):
    model = build("llama")
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    spread = tf.LlamaForCausalLM.from_pretrained(
        tmp_path, device_map={**places, "model.layers.1": "disk"}, offload_folder=tmp_path / "disk"
    )
    assert next(spread.model.layers[1].parameters()).is_meta
    assert_close(ranks.results(spread), ranks.results(model), **CLOSE)


@pytest.mark.parametrize("implementation", ["sdpa", "attnkern"])
def test_continuous_batching_is_refused_in_a_block_before_it_can_switch_the_model(implementation):
    model = build("llama", attn_implementation=implementation)
    with attnkern.intervene(model, "uniform"):
        with pytest.raises(NotImplementedError, match="continuous batching"):
            model.generate_batch([[5, 6, 7]], tf.GenerationConfig(max_new_tokens=2))
        assert model.config._attn_implementation == implementation
        model.config._attn_implementation = "paged|eager"  # as a manager that was started before the block leaves it
        with pytest.raises(NotImplementedError, match="continuous batching"):
            model(ranks.IDS)
