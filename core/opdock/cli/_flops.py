"""`opdock flops`: counts a model's FLOPs, MACs and parameters."""

import argparse
import contextlib
import json
import sys
from typing import TYPE_CHECKING, Any

import opdock
from opdock._log import warn
from opdock._text import describe_exception
from opdock.errors import OpdockError

if TYPE_CHECKING:
    import torch

    from opdock.flops import Profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="module:name or file.py:name, for a model or what builds one, with literal arguments "
        "if need be, as in 'torch.nn:LSTM(64, 128)'; or hf:name, for a Hugging Face configuration",
    )
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="a tensor to pass, such as 1x3x224x224 or input_ids=1x128:int64; may be repeated",
    )
    parser.add_argument(
        "--device",
        help="where to build it, or auto; meta needs no memory, and is the default for hf:name",
    )
    parser.add_argument("--train", action="store_true", help="use training mode, not evaluation")
    parser.add_argument("--backward", action="store_true", help="count the backward pass too")
    parser.add_argument(
        "--latency", action="store_true", help="time the model too, and give its MFU"
    )
    parser.add_argument("--depth", type=_depth, metavar="N", help="show only N levels of modules")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")


def run(arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # what the model prints must not spoil the JSON
        result, sample = _profile(arguments)
    share = _share_of_peak(result, sample) if arguments.latency else {}
    if arguments.json:
        counts = json.loads(result.to_json(arguments.depth))
        print(json.dumps({"mfu": None, "peak": None} | share | counts, indent=2))
        return 0
    print(result.table(arguments.depth))
    if share:
        from opdock.flops._result import abbreviate

        peak = share["peak"]
        rate = f"{abbreviate(round(peak['flops']))}FLOP/s"
        where = f"in {peak['dtype']} on {peak['device']}"
        print(f"MFU:       {share['mfu']:.1%} of {rate}, measured {where}")
    return 0


def _share_of_peak(result: "Profile", sample: "torch.Tensor") -> dict[str, Any]:
    """Model FLOPs utilisation: the products of the timed passes, against the device's best."""
    try:
        peak = opdock.get_accelerator(sample).peak(sample.dtype)
    except (OpdockError, ValueError) as error:  # the counts and times still stand
        warn(f"there is no MFU, since {error}")
        return {}
    flops = 2 * (result.macs + (result.backward_macs or 0))
    seconds = (result.latency or 0) + (result.backward_latency or 0)
    where = {"dtype": str(sample.dtype).removeprefix("torch."), "device": str(sample.device)}
    return {"mfu": flops / seconds / peak.flops, "peak": peak._asdict() | where}


def _device(text: str) -> str:
    """What torch knows is torch's, so "cuda" serves on an AMD machine too."""
    import torch

    try:
        return str(torch.device(text))
    except RuntimeError:
        return str(opdock.get_accelerator(text).device)


def _depth(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of levels")
    return int(text)


def _profile(arguments: argparse.Namespace) -> "tuple[Profile, torch.Tensor]":
    """Also gives a tensor with the model's dtype and device."""
    from opdock.flops import profile  # imports torch, which --help does without
    from opdock.flops._call import is_lazy
    from opdock.flops._command_line import load_model, parse_inputs
    from opdock.flops._tensors import like_most_weights

    inputs = parse_inputs(arguments.input)
    device = arguments.device and _device(arguments.device)
    if device == "meta" and arguments.latency:
        raise OpdockError("the meta device cannot be timed.", fix="drop --latency or --device meta")
    if device is None and arguments.model.startswith("hf:") and not arguments.latency:
        device = "meta"
    model = load_model(arguments.model, device)
    try:
        model.train(arguments.train)
        args = [each.tensor(model) for each in inputs if not each.keyword]
        kwargs = {each.keyword: each.tensor(model) for each in inputs if each.keyword}
        if is_lazy(model):
            model(*args, **kwargs)
        result = profile(
            model, args, kwargs, backward=arguments.backward, latency=arguments.latency
        )
        return result, like_most_weights(model)
    except OpdockError:
        raise
    except Exception as error:
        raise OpdockError(
            f"{arguments.model} failed on {' and '.join(arguments.input) or 'no input'}.",
            found=describe_exception(error),
            fix="give one --input [NAME=]SHAPE[:DTYPE] for each tensor; token ids need :int64",
        ) from error
