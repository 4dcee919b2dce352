"""A built-in op is its definition, and what a plugin's callable is given may never change."""

import inspect
import re

import pytest

import opdock
from opdock.ops._definition import definition
from opdock.ops._schema import Schema
from opdock.registry._op_names import BUILT_IN, TORCH_SERVES
from support.programs import ROOT

OPTIMIZER = "table, step, options", None
NORM = "x, weight, bias, residual, eps", "grad, x, weight, grad_sum, eps, sums"
ATTENTION = "q, k, v, causal, dropout_p, scale, key_mask, block_mask, block_size, seed"
LOSS = "hidden, weight, labels, bias, ignore_index, label_smoothing, softcap, wanted"
PACKED = "codes, scales, offsets, shape, bits, group_size"
CALLABLES = {
    "adagrad": OPTIMIZER,
    "adam": OPTIMIZER,
    "adam_8bit": OPTIMIZER,
    "attention": (ATTENTION, f"grad, out, log_sums, {ATTENTION}"),
    "bias_gelu": ("x, bias, approximate", "grad, x, bias, approximate, sums"),
    "decode": ("x, decoder, cache, start, cos, sin, key_mask", None),
    "dequantize": ("codes, scales, offsets, shape, dtype, bits, group_size", None),
    "grad_norm": ("table", None),
    "lamb": OPTIMIZER,
    "layer_norm": NORM,
    "linear_cross_entropy": (LOSS, f"grad, {LOSS}"),
    "lion": OPTIMIZER,
    "quantize": ("x, bits, group_size, symmetric, seed", None),
    "quantized_linear": (f"x, {PACKED}, bias", f"grad, {PACKED}"),
    "rms_norm": NORM,
    "rotary_embedding": ("x, cos, sin, interleaved", "grad, cos, sin, interleaved"),
    "scaled_masked_softmax": ("x, mask, scale, causal", "grad, out, scale"),
    "swiglu": ("gate, up", "grad, gate, up"),
}


def parameters(op):
    return op and ", ".join(inspect.signature(op.reference).parameters)


@pytest.mark.parametrize("name", CALLABLES)
def test_a_plugins_callable_takes_what_it_did_in_the_last_release(name):
    op = definition(name)
    assert (parameters(op), parameters(op.backward)) == CALLABLES[name]


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_manual_states_those_arguments(name):
    op, page = definition(name), (ROOT / "docs/plugins.md").read_text()
    (row,) = re.findall(rf"^\| [^|]*`{name}`[^|]*\|(.*)", page, re.MULTILINE)
    assert re.findall("`(.*?)`", row) == [parameters(each) for each in (op, op.backward) if each]


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_definition_is_complete(name):
    op = definition(name)
    assert getattr(opdock.ops, name) is op.function
    assert op.torch_serves == (name in TORCH_SERVES)
    assert all([op.trial, op.examples, op.flops, op.native])
    for each in filter(None, (op, op.backward)):
        assert each.run_lists or ", ".join(Schema(each.schema).names) == parameters(each)
