"""The blocks' and the quantizer's trials, on real hardware. The CPU runs a few, to prove these."""

from itertools import cycle, islice
from unittest import mock

import pytest
import torch

import opdock
from blocks import trials
from opdock.ops._definition import definition
from opdock.ops._dispatch import kernels_at_any_size
from opdock.ops._libraries import DeviceLibrary, HostLibrary
from opdock.testing._cases import check_form_at
from support.devices import DEVICES
from support.quantizing import DTYPES, MODES, awkward_groups, checked_round_trip, identical
from support.training import randn


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture
def launch(device):
    """Counts the kernels that are launched on the device."""
    library = HostLibrary if device.type == "cpu" else DeviceLibrary
    with mock.patch.object(library, "launch", autospec=True, side_effect=library.launch) as spy:
        yield spy


def moved(value, device):
    """`to` would close the gaps between a tensor's rows, and align it."""
    if not torch.is_tensor(value):
        return value
    room = value.new_zeros(value.untyped_storage().nbytes() // value.itemsize, device=device)
    return room.as_strided(value.shape, value.stride(), value.storage_offset()).copy_(value)


@pytest.mark.parametrize("op", trials.OPS)
def test_blocks_match_float64(device, launch, op):
    loaded = opdock.ops.load(op, device)
    assert loaded.native, loaded.reason

    def on_device(**given):
        results = loaded(**{name: moved(value, device) for name, value in given.items()})
        return [each.cpu() for each in trials.as_list(results)]

    with kernels_at_any_size():
        for seed in range(2 if device.type == "cpu" else 4 * len(trials.WIDTHS)):
            launch.reset_mock()
            trials.trial(op, seed, function=on_device)
            assert launch.call_count == 2  # forward and backward
        if device.type != "cpu":  # more rows than a grid has teams
            trials.trial(op, 0, (4200, 1030), on_device)


@pytest.mark.parametrize("op", trials.OPS)
def test_aligned_rows_of_each_size_of_team_and_beyond_the_registers(device, launch, op):
    """The 24 rows leave a team spare, and the widths leave threads spare."""
    narrow = [] if op == "rotary_embedding" else [8, 40, 72]  # its heads have 128
    widths = [256] if device.type == "cpu" else [*narrow, 128, 1152, 5120, 8192, 12288, 16512]
    for turn, form in enumerate(definition(op).examples):
        for width, dtype in zip(widths, islice(cycle(DTYPES), turn, None), strict=False):
            launch.reset_mock()
            check_form_at(op, form, 24, width, dtype, device)
            assert launch.call_count >= 2


def assert_as_on_the_cpu(x, device, group_size, bits, symmetric, seed):
    wanted, values = checked_round_trip(x, bits, group_size, symmetric, seed)
    options = {"symmetric": symmetric, "stochastic_rounding": seed is not None, "seed": seed}
    found = opdock.ops.quantize(moved(x, device), bits, group_size, **options)
    for part in ("codes", "scales", *([] if symmetric else ["offsets"])):
        identical(getattr(found, part).cpu(), getattr(wanted, part))
    identical(opdock.ops.dequantize(found).cpu(), values)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_quantizer_gives_the_cpus_bits(device, launch, dtype):
    assert all(opdock.ops.load(op, device).native for op in ("quantize", "dequantize"))
    for mode in MODES[-1:] if device.type == "cpu" else MODES:
        assert_as_on_the_cpu(awkward_groups(dtype), device, 8, **mode)
        assert_as_on_the_cpu(randn(9002, dtype)[1:], device, 128, **mode)
        for group_size in (8, 128, 130, 1000, 2048, 5002):
            assert_as_on_the_cpu(randn(9001, dtype), device, group_size, **mode)
    assert {call.args[1] for call in launch.call_args_list} == {
        "opdock_quantize",
        "opdock_dequantize",
    }


@pytest.mark.gpu
def test_more_groups_and_tiles_than_a_grid_has_blocks():
    cores = torch.cuda.get_device_properties(0).multi_processor_count
    assert_as_on_the_cpu(randn(32 * cores * 4096 + 5001), "cuda", 2048, **MODES[0])
