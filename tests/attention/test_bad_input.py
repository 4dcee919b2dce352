import pytest
import torch

from attention.trials import both_passes, inputs
from opdock import ops

Q, K, V = inputs()


def bools(*shape):
    return torch.ones(shape, dtype=torch.bool, device="cpu")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor, not list"),
        ({"q": Q[0]}, ValueError, r"q must have shape \(batch, heads, positions, size\)"),
        ({"k": K.long()}, TypeError, "k must hold fp32"),
        ({"v": V.half()}, TypeError, "v holds torch.float16, but q holds torch.float32"),
        ({"v": V.to("meta")}, ValueError, "v is on meta"),
        ({"k": K[..., :8]}, ValueError, r"k is \(2, 2, 70, 8\)"),
        ({"k": K[:1], "v": V[:1]}, ValueError, "k must have the batch and size of q"),
        ({"v": V[:, :, :9]}, ValueError, r"v is \(2, 2, 9, 16\)"),
        ({"q": Q[:, :3]}, ValueError, "3 heads, which is no multiple of the 2"),
        ({"causal": 1}, TypeError, "causal must be True or False"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1"),
        ({"dropout_p": torch.nan}, ValueError, "dropout_p must be finite"),
        ({"scale": "auto"}, TypeError, "scale must be a number"),
        ({"key_mask": bools(2, 70).long()}, TypeError, r"convert ones and zeros with \.bool"),
        ({"key_mask": bools(2, 1, 1, 70)}, ValueError, r"which is \(2, 70\), not \(2, 1, 1, 70\)"),
        ({"key_mask": bools(2, 70).to("meta")}, ValueError, "key_mask is on meta"),
        ({"block_mask": bools(1, 1)}, ValueError, r"shape \(2, 2\) or \(4, 2, 2\), for 70 queries"),
        ({"block_mask": bools(2, 2, 2)}, ValueError, r"block_size=64, not \(2, 2, 2\)"),
        ({"block_mask": bools(2, 2).float()}, TypeError, "block_mask must hold bool"),
        ({"block_size": 0}, ValueError, "block_size must be positive"),
        ({"block_size": 16.0}, TypeError, "block_size must be an int"),
        ({"window": 3}, TypeError, "window"),
    ],
)
def test_it_raises_before_a_kernel_runs_or_a_number_is_drawn(launches, change, error, message):
    before = torch.get_rng_state()
    with pytest.raises(error, match=message):
        ops.attention(**{"q": Q, "k": K, "v": V, "dropout_p": 0.1} | change)
    assert launches == []
    assert torch.equal(torch.get_rng_state(), before)


def test_the_registered_op_needs_a_seed_for_dropout():
    with pytest.raises(ValueError, match="dropout needs a seed"):
        torch.ops.opdock.attention(Q, K, V, False, 0.1, 1.0, None, None, 64, None)


@pytest.mark.cpu_only
@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0, "keys": 3}, {"keys": 0}])
def test_empty_tensors_give_what_torch_gives(empty):
    tensors, sdpa = inputs(**empty, key_heads=4), torch.nn.functional.scaled_dot_product_attention
    found = both_passes(ops.attention, tensors, causal=True, dropout_p=0.1)
    torch.testing.assert_close(found, both_passes(sdpa, tensors, is_causal=True, dropout_p=0.1))
