"""`DeepSpeedTransformerLayer` on opdock's ops.

The class, its config and its parameters stay DeepSpeed's. It hands its work to an autograd function
and a compiled module, both globals of its own module, and those are replaced.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from opdock import ops

# BERT adds -10000 to the scores of padding, which is this in bf16.
_PADDING = -9984


def replace_kernels(module: Any) -> None:
    """`module` is `deepspeed.ops.transformer.transformer`."""
    module.DeepSpeedTransformerFunction = _Function
    module.transformer_cuda_module = module.stochastic_transformer_cuda_module = _Module


class _Module:
    @staticmethod
    def create_transformer_layer_fp32(
        layer: int,
        batch_size: int,
        hidden_size: int,
        heads: int,
        intermediate_size: int,
        attn_dropout_ratio: float,
        hidden_dropout_ratio: float,
        *_: Any,
    ) -> None:
        """Our ops keep no state for a layer, so this only checks its config."""
        if heads < 1 or hidden_size % heads:
            raise ValueError(
                f"the config's heads must divide its hidden_size, but they are {heads} and "
                f"{hidden_size}"
            )
        if max(attn_dropout_ratio, hidden_dropout_ratio) > 1:
            raise ValueError(
                "the config's attn_dropout_ratio and hidden_dropout_ratio must be at most 1, "
                f"not {attn_dropout_ratio} and {hidden_dropout_ratio}"
            )

    create_transformer_layer_fp16 = create_transformer_layer_fp32


class _Function:
    @staticmethod
    def apply(
        x: Tensor, mask: Tensor | None, layer: object, grads: object, layer_id: int, *rest: Any
    ) -> Tensor | tuple[Tensor]:
        *parameters, config = rest
        if grads is not None:
            raise ValueError("grads= serves DeepSpeed's own tests; read each parameter's .grad")
        if x.dim() != 3 or x.size(2) != config.hidden_size:
            raise ValueError(
                f"hidden_states must have shape (batch, positions, {config.hidden_size}), "
                f"not {tuple(x.shape)}"
            )
        out = _layer(x, _added_mask(mask, x, config.heads), config, *parameters)
        return (out,) if config.return_tuple else out


def _layer(x: Tensor, mask: Tensor | None, config: Any, *parameters: Tensor) -> Tensor:
    qkv_w, qkv_b, out_w, out_b, attn_nw, attn_nb, up_w, up_b, down_w, down_b, norm_w, norm_b = (
        parameters
    )
    eps, is_pre_norm = config.layer_norm_eps, config.pre_layer_norm
    # A ratio that the config leaves out is -1.
    attn_p, hidden_p = (
        max(0.0, ratio) if config.training else 0.0
        for ratio in (config.attn_dropout_ratio, config.hidden_dropout_ratio)
    )

    def finish(inner: Tensor) -> Tensor:
        return functional.linear(ops.bias_gelu(inner, up_b, approximate="tanh"), down_w, down_b)

    qkv = functional.linear(
        ops.layer_norm(x, norm_w, norm_b, eps) if is_pre_norm else x, qkv_w, qkv_b
    )
    q, k, v = (each.transpose(1, 2) for each in qkv.unflatten(2, (3, config.heads, -1)).unbind(2))
    attended = _attend(q, k, v, mask, attn_p).transpose(1, 2).flatten(2)
    attended = functional.dropout(functional.linear(attended, out_w, out_b), hidden_p)
    normed, total = ops.layer_norm(attended, attn_nw, attn_nb, eps, residual=x)

    inner = functional.linear(normed, up_w)
    out = (
        checkpoint(finish, inner, use_reentrant=False) if config.gelu_checkpoint else finish(inner)
    )
    out = functional.dropout(out, hidden_p)
    if is_pre_norm:
        return out + total
    return ops.layer_norm(out, norm_w, norm_b, eps, residual=normed)[0]


def _added_mask(mask: Tensor | None, x: Tensor, heads: int) -> Tensor | None:
    """With four dimensions. DeepSpeed reads one value for each key, whatever the shape."""
    if mask is None:
        return None
    batch, length, _ = x.shape
    if not mask.is_floating_point():
        raise TypeError(
            f"attention_mask is added to the scores, so it cannot hold {mask.dtype}; "
            "for ones and zeros, pass (1.0 - mask.float()) * -10000"
        )
    if mask.shape in ((batch, length), (batch, 1, length)):
        mask = mask.reshape(batch, 1, 1, length)
    fits = all(
        own in (1, size) for own, size in zip(mask.shape, (batch, heads, length), strict=False)
    )
    if mask.dim() != 4 or not fits or mask.size(3) != length:
        raise ValueError(
            f"attention_mask must have shape {(batch, 1, 1, length)}, not {tuple(mask.shape)}"
        )
    return mask.detach()


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> Tensor:
    if mask is None:
        return ops.attention(q, k, v, dropout_p=dropout_p)
    # Reading the mask would make a GPU's step wait, and there torch's attention serves anyway.
    if mask.is_cpu and mask.shape[1:3] == (1, 1):
        present = mask[:, 0, 0] == 0
        if (present | (mask[:, 0, 0] <= _PADDING)).all() and present.any(1).all():
            return ops.attention(q, k, v, dropout_p=dropout_p, key_mask=present.expand(len(q), -1))
    return functional.scaled_dot_product_attention(q, k, v, mask.to(q.dtype), dropout_p)
