"""`init_inference`'s kernel injection, by `optimize`. The engine stays DeepSpeed's."""

import functools
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch.nn import Module

import opdock

#: Hugging Face's names for the families that `optimize` knows whole. For some others, DeepSpeed
#: has kernels that do more.
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3", "gpt2", "bert")


def replace_injection(engine_class: Any) -> None:
    stock = engine_class.__init__

    @functools.wraps(stock)
    def start(engine: Any, model: Any, config: Any) -> None:
        if not (_is_plain_injection(config) and _is_known(model)):
            stock(engine, model, config)
            return
        dtype = _dtype_for(model, config)
        if config.dtype is torch.int8:  # first, so that the device never holds the float weights
            opdock.quantize_weights(model, config.quant.weight.num_bits)
        changes = {"replace_with_kernel_inject": False, "dtype": dtype}
        stock(engine, model, config.model_copy(update=changes))
        engine._config = config
        opdock.optimize(model.eval())  # DeepSpeed's kernels have no dropout either

    engine_class.__init__ = start


def _is_plain_injection(config: Any) -> bool:
    """DeepSpeed shards, loads and saves weights as part of its own injection."""
    parallel = config.tensor_parallel
    return (
        config.replace_with_kernel_inject
        and not (config.injection_policy or parallel.tp_size > 1 or parallel.mpu)
        and not (config.checkpoint or config.save_mp_checkpoint_path)
    )


def _is_known(model: object) -> bool:
    if not isinstance(model, Module) or any(each.is_meta for each in model.parameters()):
        return False
    if family := getattr(getattr(model, "config", None), "model_type", None):
        return family in _FAMILIES
    return any(entry.part in ("attention", "rotary") for entry in opdock.explain(model))


def _dtype_for(model: Module, config: Any) -> Any:
    """The model's own serves for int8, and where DeepSpeed would refuse its default of fp16."""
    supported = get_accelerator().supported_dtypes()
    was_chosen = "dtype" in config.model_fields_set and config.dtype is not torch.int8
    if was_chosen or config.dtype in supported:
        return config.dtype
    return next((each.dtype for each in model.parameters() if each.dtype in supported), torch.float)
