"""Makes a model and its inputs from the words of a command line."""

import ast
import functools
import importlib
import os
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opdock._extras import import_package
from opdock._text import describe_exception
from opdock.errors import OpdockError
from opdock.flops._tensors import like_input

_FORMS = "write module:name, file.py:name, module:name(literal arguments) or hf:name"


class Input(NamedTuple):
    keyword: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    def tensor(self, model: nn.Module) -> Tensor:
        """Ones, which are valid as token ids, as labels and as a mask that hides nothing."""
        like = like_input(model)
        dtype = self.dtype or like.dtype
        keeps_values = like.is_meta and not (dtype.is_floating_point or dtype.is_complex)
        return torch.ones(self.shape, dtype=dtype, device="cpu" if keeps_values else like.device)


def parse_inputs(texts: Sequence[str]) -> list[Input]:
    inputs = [_parse_input(text) for text in texts]
    keywords = [each.keyword for each in inputs if each.keyword]
    for keyword in keywords:
        if keywords.count(keyword) > 1:
            raise OpdockError(f"the input {keyword} is given twice.", fix="keep one of them")
    return inputs


def _parse_input(text: str) -> Input:
    match = re.fullmatch(r"(?:(\w+)=)?(\d+(?:[x,]\d+)*)(?::(\w+))?", text)
    if not match:
        raise OpdockError(
            f"{text!r} does not describe an input.",
            fix="write [NAME=]SHAPE[:DTYPE], as in 1x3x224x224 or input_ids=1x128:int64",
        )
    keyword, shape, dtype_name = match.groups()
    dtype = vars(torch).get(dtype_name) if dtype_name else None
    if dtype_name and not isinstance(dtype, torch.dtype):
        raise OpdockError(
            f"{dtype_name!r} is not a dtype.", fix="use torch's name, such as float32 or int64"
        )
    return Input(keyword, tuple(map(int, re.split("[x,]", shape))), dtype)


def load_model(text: str, device: str | None) -> nn.Module:
    """Build the model on `device`, so that on `meta` its weights are never allocated."""
    match = re.fullmatch(r"(hf):(.+)|(.+?):([\w.]+(?:\(.*\))?)", text, re.DOTALL)
    if not match:
        raise OpdockError(f"{text!r} does not name a model.", fix=_FORMS)
    try:
        build = _hub_model(match[2]) if match[1] else _python_model(match[3], match[4])
        if device:  # in torch 2.6, a model that imports this while it is built on meta fails
            importlib.import_module("torch._dynamo")
        with torch.device(device or "cpu"):
            model = build()
        if isinstance(model, nn.Module):
            return model.to(device) if device else model
    except OpdockError:
        raise
    except Exception as error:
        raise OpdockError(
            f"{text} could not be loaded{f' on {device}' if device else ''}.",
            found=describe_exception(error),
            fix=f"check the name, its arguments and the device; {_FORMS}",
        ) from error
    raise OpdockError(
        f"{text} is not a model.",
        found=f"a value of type {type(model).__name__}",
        fix="name a torch.nn.Module, or a class or function that returns one",
    )


def _python_model(source: str, expression: str) -> Any:
    name, is_called, _ = expression.partition("(")
    args, kwargs = _literal_arguments(expression) if is_called else ([], {})
    first, *rest = name.split(".")
    if source.endswith(".py"):
        sys.path.insert(0, str(Path(source).resolve().parent))
        members = runpy.run_path(source)
        if first not in members:
            raise AttributeError(f"{source} defines no {first!r}")
        target = members[first]
    else:
        sys.path.insert(0, os.getcwd())
        target = getattr(importlib.import_module(source), first)
    target = functools.reduce(getattr, rest, target)
    if not is_called and (isinstance(target, nn.Module) or not callable(target)):
        return lambda: target
    return functools.partial(target, *args, **kwargs)


def _literal_arguments(expression: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call: Any = ast.parse(expression, mode="eval").body
        if not isinstance(call.func, ast.Name | ast.Attribute):
            raise ValueError(expression)
        args = [ast.literal_eval(arg) for arg in call.args]
        return args, {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    except (AttributeError, SyntaxError, ValueError):
        raise OpdockError(
            f"the arguments in {expression} are not Python literals.",
            fix="use numbers, strings, tuples and the like, or name a function that builds it",
        ) from None


def _hub_model(name: str) -> Any:
    """Fetch only the configuration: counts do not depend on the weights."""
    transformers = import_package(f"hf:{name}", "transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    for architecture in config.architectures or ():
        if model_class := getattr(transformers, architecture, None):
            return functools.partial(model_class._from_config, config)
    return functools.partial(transformers.AutoModel.from_config, config, trust_remote_code=False)
