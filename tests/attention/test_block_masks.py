"""deepspeed_layouts.json holds what `make_layout` gave in DeepSpeed 0.16.9, as rows in hexadecimal.

Each was made after `random.seed(seed)`, and with `different_layout_per_head` if it has `num_heads`.
"""

import json
import random
from pathlib import Path

import pytest
import torch

from opdock.ops import block_masks

LAYOUTS = json.loads(Path(__file__).with_name("deepspeed_layouts.json").read_text())


@pytest.mark.parametrize("name", block_masks.__all__)
def test_it_is_deepspeeds_layout(name):
    assert LAYOUTS[name]
    for options, rows in LAYOUTS[name]:
        mask, blocks = getattr(block_masks, name)(**options), options["blocks"]
        heads = [options["num_heads"]] if "num_heads" in options else []
        assert (mask.dtype, mask.device.type) == (torch.bool, "cpu")
        assert list(mask.shape) == [*heads, blocks, blocks]
        found = ["".join(map(str, row)) for row in mask.view(-1, blocks).int().tolist()]
        assert found == [f"{int(row, 16):0{blocks}b}" for row in rows.split()], options


@pytest.mark.parametrize("name", block_masks.__all__)
def test_a_sequence_may_be_shorter_than_the_pattern(name):
    assert getattr(block_masks, name)(1).tolist() == [[True]]
    assert getattr(block_masks, name)(0).shape == (0, 0)


def test_random_blocks_leave_the_programs_generators_alone():
    before = random.getstate(), torch.get_rng_state().tolist()
    mask = block_masks.bigbird(20, num_random_blocks=3, attention="unidirectional")
    assert torch.equal(mask, mask.tril())
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dense", {"blocks": 8.0}, "blocks takes whole numbers, not 8.0"),
        ("local_sliding_window", {"attention": "causal"}, "'unidirectional', not 'causal'"),
        ("local_sliding_window", {"num_sliding_window_blocks": 0}, "must be at least 1, not 0"),
        ("fixed", {"num_global_blocks": 3}, "a multiple of num_global_blocks"),
        ("fixed", {"num_different_global_patterns": 5, "num_heads": 8}, "hold 5 pattern"),
        ("fixed", {"num_different_global_patterns": 2}, "pass num_heads"),
        ("fixed", {"attention": "unidirectional", "horizontal_global_attention": True}, "ahead"),
        ("variable", {"local_window_blocks": []}, "at least one size"),
        ("variable", {"local_window_blocks": [2, 0]}, "local_window_blocks must be at least 1"),
        ("variable", {"global_block_end_indices": [1, 2]}, "one end for each of the 1"),
        ("bslongformer", {"global_block_indices": [-1]}, "at least 0, not -1"),
        ("bslongformer", {"global_block_end_indices": [0]}, "end_indices must be at least 1"),
        ("variable", {"local_window_blocks": 4}, "local_window_blocks must be a list"),
        ("bslongformer", {"global_block_indices": 0}, "global_block_indices must be a list"),
        ("bigbird", {"num_heads": 0}, "num_heads must be at least 1"),
    ],
)
def test_bad_input(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(block_masks, name)(**{"blocks": 8} | options)
