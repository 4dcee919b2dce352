"""With no card, a kernel's speed is judged by the bytes that it moves."""

import pytest
import torch

import opdock_sim
from opdock import ops
from opdock.ops._definition import definition
from opdock.ops._examples import DTYPES
from opdock.testing._cases import Call, cases

pytestmark = pytest.mark.sim
SIM = "sim:0"
BLOCKS = ("rms_norm", "layer_norm", "swiglu", "bias_gelu", "scaled_masked_softmax")
FORMS = [
    pytest.param(op, form, id=f"{op} {form.title}".strip())
    for op in (*BLOCKS, "rotary_embedding")
    for form in definition(op).examples
    if form.title != "causal"
]
F32, BF16, F16 = DTYPES


def assert_near_the_least(traffic, read, written):
    least, found = read + written, traffic.read + traffic.written
    assert 0.9 * least <= found <= 1.1 * least


def test_each_load_and_store_is_counted_and_only_in_the_block():
    gate, up = (torch.ones(3, 1001, device=SIM) for _ in range(2))
    ops.swiglu(gate, up)
    with opdock_sim.count_traffic() as both, opdock_sim.count_traffic(cached=up.nbytes) as none:
        ops.swiglu(gate, up)
    ops.swiglu(gate, up)
    assert (both.read, both.written) == (2 * up.nbytes, up.nbytes)
    assert (none.read, none.written) == (0, 0)


@pytest.mark.parametrize(("op", "form"), FORMS)
@pytest.mark.parametrize(("width", "dtype"), [(4096, F16), (8192, F32), (16384, BF16)], ids=str)
def test_a_block_moves_each_byte_once(op, form, width, dtype):
    if op == "layer_norm":
        width = min(width, 8192)  # the sums of more columns do not fit the registers
    call = Call(form, 96 * 16384 // width, width, dtype, torch.device(SIM))
    size = call.varied[0].nbytes
    with opdock_sim.count_traffic(cached=64 << 10) as traffic:  # weights and angles, not sums
        call.both(form.ours)
    assert_near_the_least(traffic, form.reads * size, form.writes * size)


def test_causal_softmax_does_not_read_the_hidden_keys():
    x = torch.randn(1, 512, 512, device=SIM)
    with opdock_sim.count_traffic() as traffic:
        ops.scaled_masked_softmax(x, causal=True)
    assert_near_the_least(traffic, x.nbytes / 2, x.nbytes)


def test_the_loss_reads_its_logits_once_for_their_total_and_once_for_their_gradient():
    hidden, weight = (torch.randn(n, 8, device=SIM, requires_grad=True) for n in (8, 32768))
    labels, logits = torch.arange(8, device=SIM), 8 * 32768 * 4
    with opdock_sim.count_traffic() as traffic:
        ops.linear_cross_entropy(hidden, weight, labels)
    assert_near_the_least(traffic, 2 * logits, logits)


@pytest.mark.parametrize(
    "op", ["adam", "adam_8bit", "adagrad", "lion", "lamb", "grad_norm", "quantize", "dequantize"]
)
def test_a_pass_over_long_tensors_moves_what_it_must(op):
    for case in cases(op, torch.device(SIM), 1 << 17):
        rivals = case.prepare()
        with opdock_sim.count_traffic(cached=4 << 10) as traffic:  # tables and scales
            rivals.ours()
        assert_near_the_least(traffic, rivals.read, rivals.written)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_few_rows_read_a_packed_weight_once(bits):
    x, weight = torch.randn(3, 4096, device=SIM), torch.randn(64, 4096, device=SIM)
    packed = ops.quantize(weight, bits, 128)
    with opdock_sim.count_traffic(cached=x.nbytes) as traffic:
        ops.quantized_linear(x, packed)
    assert_near_the_least(traffic, packed.codes.nbytes, 0)
