"""Inputs for attention, and torch's own answer in float64."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from opdock import ops
from opdock.ops._definition import definition

BOTH_KERNELS = ["opdock_attention", "opdock_attention_backward"]


def draw(*shape, seed=0, dtype=torch.float32):
    generator = torch.Generator("cpu").manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, device="cpu").to(dtype)


def inputs(queries=70, keys=None, size=16, value_size=None, heads=4, key_heads=2, batch=2, **dtype):
    """Transposed views, as a model passes them."""
    keys = queries if keys is None else keys
    shapes = (queries, heads, size), (keys, key_heads, size), (keys, key_heads, value_size or size)
    return [
        draw(batch, *shape, seed=seed, **dtype).transpose(1, 2) for seed, shape in enumerate(shapes)
    ]


def masks(q, k, block_size):
    blocks = [-(-each.size(2) // block_size) for each in (q, k)]
    return {
        "key_mask": draw(len(q), k.size(2)) < 0.7,
        "block_mask": draw(q.size(1), *blocks) < 0.5,
        "block_size": block_size,
    }


def dense_mask(q, k, causal=False, key_mask=None, block_mask=None, block_size=64):
    mask = torch.ones(*q.shape[:3], k.size(2), dtype=torch.bool, device="cpu")
    if key_mask is not None:
        mask &= key_mask.cpu()[:, None, None]
    if block_mask is not None:
        wide = block_mask.cpu().repeat_interleave(block_size, -1).repeat_interleave(block_size, -2)
        mask &= wide[..., : q.size(2), : k.size(2)]
    return mask.tril() if causal else mask


def torchs(q, k, v, scale=None, **masks):
    with sdpa_kernel(SDPBackend.MATH):
        mask = dense_mask(q, k, **masks)
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def both_passes(function, tensors, **options):
    """The result, and the gradients of q, k and v."""
    tensors = [each.detach().requires_grad_() for each in tensors]
    out = function(*tensors, **options)
    grad = draw(*out.shape, seed=9).bfloat16().to(out)  # the same in every dtype
    return [out.detach(), *torch.autograd.grad(out, tensors, grad)]


def assert_right(found, exact, dtype=torch.float32):
    for ours, theirs in zip(found, exact, strict=True):
        assert ours.dtype == dtype
        epsilons = 16 if dtype == torch.float32 else 2
        tolerance = epsilons * torch.finfo(dtype).eps * max(1, float(theirs.abs().max()))
        torch.testing.assert_close(ours.cpu().double(), theirs.double(), rtol=0, atol=tolerance)


def check(tensors, function=ops.attention, **options):
    exact = both_passes(torchs, [each.cpu().double() for each in tensors], **options)
    assert_right(both_passes(function, tensors, **options), exact, tensors[0].dtype)


def check_dropout(tensors, p, block_size):
    """Beside the reference, which draws the same numbers from a seed."""
    options = True, p, 0.25, *masks(*tensors[:2], block_size).values(), torch.tensor(2**61 + 12345)
    found = both_passes(lambda *x: torch.ops.opdock.attention(*x, *options)[0], tensors)
    reference, exact = definition("attention").reference, [x.double() for x in tensors]
    assert_right(found, both_passes(lambda *x: reference(*x, *options)[0], exact))


def check_everything():
    """Each path through the kernel, in three calls, which are small enough to go to torch."""
    check_dropout(inputs(75, 90, 5, 19, heads=2, key_heads=1, batch=1), 0.3, 24)
    check(inputs(131, size=32, heads=1, key_heads=1, batch=1, dtype=torch.bfloat16), causal=True)
    check(inputs(9, 67, 17, heads=2, dtype=torch.float16))
