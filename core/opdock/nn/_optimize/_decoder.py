"""Reads a Hugging Face model of Llama's kind as an `ops.Decoder`, and makes a narrow stand-in.

Names only say which child might be which part. The stand-in shows whether they are used that way.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from opdock.nn._optimize._checking import Probe, computes, draw, inputs, stand_in
from opdock.nn._optimize._layers import Norm, find_norm, has_own_weights
from opdock.nn._optimize._swap import Settings, is_ordinary
from opdock.nn._quantized_layers import QuantizedLinear
from opdock.ops._builtin._decoder import (
    ACTIVATIONS,
    MATRICES,
    NORMS,
    Activation,
    Decoder,
    DecoderLayer,
)

CHILDREN = {"embed_tokens", "layers", "norm", "rotary_emb"}
_PATHS = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "activation": "mlp.act_fn",
}
_ROLES = {path: role for role, path in _PATHS.items()}
_BLOCKS = ("self_attn", "mlp")
_OPTIONAL = {"query_norm", "key_norm"}
_WIDTH, _INNER, _KEY_HEADS = 8, 12, 2


class NotADecoder(Exception):
    """Its text is the reason that `explain` gives."""


class DecoderOptions(NamedTuple):
    """The options of a `Decoder`."""

    head_size: int
    eps: float
    scale: float
    activation: Activation
    norm_offset: float


def parts_of(layer: Any) -> dict[str, Any]:
    """By the names of `DecoderLayer`'s fields."""
    children = dict(layer._modules)
    for name in _BLOCKS:
        block = children.pop(name, None)
        if block is None or block._parameters or block._buffers:
            raise NotADecoder(f"a layer's {name} is missing, or has tensors of its own")
        children |= {f"{name}.{key}": each for key, each in block._modules.items()}
    if unknown := children.keys() - _ROLES.keys():
        raise NotADecoder(f"its layers have a part that Llama's lack: {min(unknown)}")
    parts = {_ROLES[path]: each for path, each in children.items() if each is not None}
    if missing := _PATHS.keys() - _OPTIONAL - parts.keys():
        raise NotADecoder(f"its layers have no {_PATHS[min(missing)]}")
    if layer._parameters or layer._buffers:
        raise NotADecoder("its layers have tensors of their own")
    return parts


def computing_modules(model: Any) -> Iterator[Module]:
    """Those whose code and settings decide the form: all that a step bypasses but projections."""
    yield from (model, model.norm)
    for layer in model.layers:
        yield layer
        yield from (layer._modules[name] for name in _BLOCKS)
        yield from (each for role, each in parts_of(layer).items() if role not in MATRICES)


def form_of(model: Any) -> DecoderOptions:
    layers = [parts_of(each) for each in model.layers]
    if not layers:
        raise NotADecoder("it has no layers")
    norms = [model.norm, *(parts[role] for parts in layers for role in NORMS if role in parts)]
    norm, settings = find_norm(model.norm, ["norms"])[0], Settings(model.norm)
    are_alike = all(map(settings.hold_for, norms))
    if not (are_alike and isinstance(norm, Norm) and norm.op == "rms_norm") or norm.eps is None:
        raise NotADecoder("its norms are not all the same RMS norm")
    attention = model.layers[0].self_attn
    size, scale = (getattr(attention, name, None) for name in ("head_dim", "scaling"))
    if not (isinstance(size, int) and isinstance(scale, float | int)):
        raise NotADecoder("its attention has no head_dim and scaling")
    return DecoderOptions(
        size, norm.eps, scale, _activation_of(layers[0]["activation"]), norm.offset
    )


def _activation_of(module: Module) -> Activation:
    *_, sample = inputs(16, (0.1, 3.0, 1000.0))
    for name, function in ACTIVATIONS.items():
        if not module.state_dict() and computes(module, lambda _, x, f=function: f(x), [sample]):
            return name
    raise NotADecoder("its activation is neither SiLU nor a GELU")


def window_of(model: Any) -> float:
    """Up to this many positions, a sliding window or a chunk hides nothing."""
    holders = [model.config, *(layer._modules["self_attn"] for layer in model.layers)]
    sizes = [vars(each).get("sliding_window") for each in holders[1:]]
    sizes += (
        getattr(holders[0], name, None) for name in ("sliding_window", "attention_chunk_size")
    )
    return min((each for each in sizes if isinstance(each, int)), default=math.inf)


def decoder_of(model: Any, form: DecoderOptions) -> Decoder:
    """With the model's weights as they are now."""
    layers = []
    for parts in map(parts_of, model.layers):
        weights = {role: _matrix_of(parts[role]) for role in MATRICES}
        weights |= {role: _weight_of(parts[role]) for role in NORMS if role in parts}
        biases = {role: parts[role]._parameters.get("bias") for role in MATRICES}
        layers.append(
            DecoderLayer(**weights, biases={k: v for k, v in biases.items() if v is not None})
        )
    try:
        return Decoder(layers, _weight_of(model.norm), **form._asdict())
    except (TypeError, ValueError) as error:
        raise NotADecoder(str(error)) from None


def _matrix_of(module: Any) -> Any:
    if type(module).forward is QuantizedLinear.forward:
        return module.quantized
    if type(module).forward is not torch.nn.Linear.forward:
        raise NotADecoder(f"a projection is a {type(module).__name__}, not a plain linear layer")
    return _weight_of(module)


def _weight_of(module: Module) -> Tensor:
    weight = module._parameters.get("weight")
    if weight is None or not (is_ordinary(weight) or weight.dtype == torch.float64):
        raise NotADecoder("a weight is sharded, or is not a plain tensor")
    if not has_own_weights(module):
        raise NotADecoder("a weight is pruned or parametrized")
    return weight


def narrow_stand_in(model: Any, form: DecoderOptions) -> Any:
    """The model's own code around small float64 parts, whose norms have no offset.

    Scores and values are large, so that a cap or a clamp shows. The embeddings are larger still,
    so that rounding errors do not grow from layer to layer.
    """
    seeds = iter(range(1 << 30))
    groups = getattr(model.layers[0].self_attn, "num_key_value_groups", 1)
    keys = _KEY_HEADS * form.head_size

    def filled(module: Module, size: float, *shapes: tuple[int, ...]) -> Module:
        for name, shape in zip(("weight", "bias"), shapes, strict=False):
            module._parameters[name] = size * draw(*shape, seed=next(seeds))  # type: ignore[assignment]
        return module

    def linear(outputs: int, width: int, gain: float) -> Module:
        made = torch.nn.Linear(width, outputs, device="meta")
        return filled(made, gain / math.sqrt(width), (outputs, width), (outputs,))

    def norm(width: int) -> Module:
        return filled(torch.nn.RMSNorm(width, form.eps, device="meta"), 1, (width,))

    shared = {
        "query": linear(groups * keys, _WIDTH, 3),
        "key": linear(keys, _WIDTH, 3),
        "value": linear(keys, _WIDTH, 3),
        "output": linear(_WIDTH, groups * keys, 0.3),
        "gate": linear(_INNER, _WIDTH, 3),
        "up": linear(_INNER, _WIDTH, 3),
        "down": linear(_WIDTH, _INNER, 0.2),
        "query_norm": norm(form.head_size),
        "key_norm": norm(form.head_size),
        "mlp_norm": norm(_WIDTH),
    }

    def narrowed(layer: Any) -> Module:
        made = shared | {"attention_norm": norm(_WIDTH)}  # it tells the layers apart

        def children(prefix: str, module: Module) -> dict[str, Module]:
            roles = {name: _ROLES.get(prefix + name) for name in module._modules}
            return {name: made[role] for name, role in roles.items() if role in made}

        blocks = {name: layer._modules[name] for name in _BLOCKS}
        blocks = {name: stand_in(b, **children(f"{name}.", b)) for name, b in blocks.items()}
        return stand_in(layer, **blocks, **children("", layer))

    embeddings, speeds = 100 * draw(16, _WIDTH), draw(2, form.head_size)

    def rotary(x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        angles = position_ids[:, :, None, None] * speeds
        return angles[:, :, 0].cos(), angles[:, :, 1].sin()

    return stand_in(
        model,
        embed_tokens=Probe(embeddings.__getitem__),
        rotary_emb=Probe(rotary),
        layers=torch.nn.ModuleList(map(narrowed, model.layers)),
        norm=norm(_WIDTH),
    )
