"""A GPU kernel or a plugin's callable is compared with the reference before its first call."""

import contextlib
import logging
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opdock
from opdock import _log, gpu, registry
from opdock.ops import _first_use, _loading
from opdock.ops._definition import definition
from opdock.registry._op_names import BUILT_IN
from support.devices import GPUS
from support.stand_ins import SCAFFOLD
from support.training import adamw, checked_step, give_gradients, parameters


@pytest.fixture(autouse=True)
def _as_in_a_new_program(monkeypatch):
    monkeypatch.delenv("OPDOCK_VERIFY")
    monkeypatch.setattr(_log, "_said", set())
    monkeypatch.setattr(_loading, "_by_arch", {})
    monkeypatch.setattr(_loading, "_by_index", {})
    monkeypatch.setattr(_loading, "_by_device", {})


@contextlib.contextmanager
def callables(**kernels):
    class Plugin:
        @opdock.hookimpl
        def opdock_detect(self):
            return opdock.Detection(device_type="cpu", devices=[opdock.Device(index=0, name="x")])

        @opdock.hookimpl
        def opdock_kernels(self):
            return kernels

    with opdock.register_backend("cpu", Plugin()):
        yield


def norm():
    return opdock.ops.grad_norm([torch.full((4,), 2.0, device="cpu")]).item()


def right(table):
    return sum(grad.double().square().sum() for grad in table.grads)


def lacks_a_library(table):
    import a_vendors_library  # noqa: F401


FAULTY = {
    "got 1 of 1 values wrong": lambda table: right(table) * 1.01,
    "got 1 of 1 values wrong ": lambda table: right(table) * torch.nan,
    "gave None": lambda table: None,
    "No module named 'a_vendors_library'": lacks_a_library,
    "SystemExit": lambda table: exit(3),
}


@pytest.mark.parametrize("cause", FAULTY)
def test_a_faulty_callable_gives_way_with_one_log_line(caplog, cause):
    with callables(grad_norm=FAULTY[cause]):
        assert [norm(), norm()] == [4, 4]
        loaded = opdock.ops.load("grad_norm")
    (line,) = caplog.messages
    assert cause.strip() in line
    assert cause.strip() in loaded.reason
    assert not loaded.native


def test_it_is_an_error_every_time_where_native_kernels_are_required(monkeypatch):
    monkeypatch.setenv("OPDOCK_REQUIRE_NATIVE", "1")
    with callables(grad_norm=lambda table: right(table) * 4):
        for _ in range(2):
            with pytest.raises(opdock.BuildError, match="differs from its reference"):
                norm()


def test_it_can_be_skipped(monkeypatch):
    monkeypatch.setenv("OPDOCK_VERIFY", "0")
    with callables(grad_norm=lambda table: right(table) * 4):
        assert norm() == 8


def test_it_is_put_off_while_a_graph_is_captured(monkeypatch):
    with callables(grad_norm=lambda table: right(table) * 4):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            assert norm() == 8
        assert norm() == 4


def test_it_runs_once_unseen_and_leaves_random_state_alone(caplog):
    sizes, seen = [], []

    def drawing(table):
        sizes.append(table.grads[0].numel())
        if len(sizes) == 1:
            torch.rand(1), random.random()
        return right(table)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    before, cpu = (torch.get_rng_state().tolist(), random.getstate()), torch.device("cpu")
    with callables(grad_norm=drawing):
        with Watch(), torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
            assert _loading.kernel_for(definition("grad_norm"), cpu) is drawing
        assert norm() == 4
    assert (sizes, seen, caplog.messages) == ([603, 4], [], [])
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


def test_a_wrong_optimizer_never_touches_the_programs_tensors():
    def forgets_decay(table, step, options):
        definition("adam").reference(table, step, options._replace(weight_decay=0))

    with callables(adam=forgets_decay):
        params = parameters([9], device="cpu")
        give_gradients(params, 0)
        checked_step(adamw(params))


class Spoilt:
    """An op's reference, with one element of each result or written tensor moved."""

    def __init__(self, reference):
        self._reference = reference

    def __call__(self, *arguments):
        results = self._reference(*arguments)
        spoilt = arguments[0].written if results is None else results
        first = spoilt if torch.is_tensor(spoilt) else spoilt[0]
        first.view(-1)[-1:].add_(100 if first.dtype == torch.uint8 else 1000)
        return results


@pytest.mark.parametrize("op", BUILT_IN)
def test_every_built_in_op_has_a_trial_that_tells_right_from_wrong(op):
    reference = definition(op).reference
    for kernel, is_right in ((reference, True), (Spoilt(reference), False)):
        with callables(**{op: kernel}):
            _loading.kernel_for(definition(op), torch.device("cpu"))
            assert opdock.ops.load(op).native == is_right


def test_a_kernel_that_lacks_a_rare_option_still_serves_the_usual_call():
    def adam(table, step, options):
        if options.amsgrad or step.skip is not None:
            raise NotImplementedError
        definition("adam").reference(table, step, options)

    with callables(adam=adam):
        _loading.kernel_for(definition("adam"), torch.device("cpu"))
        assert opdock.ops.load("adam").native


def test_a_norm_is_tried_with_no_residual_too():
    def rms_norm(x, weight, bias, residual, eps):
        out, *rest = definition("rms_norm").reference(x, weight, bias, residual, eps)
        return [out if rest else 2 * out, *rest]

    with callables(rms_norm=rms_norm):
        _loading.kernel_for(definition("rms_norm"), torch.device("cpu"))
        assert not opdock.ops.load("rms_norm").native


def test_a_stricter_check_puts_it_off_in_autograds_threads_too():
    with callables(grad_norm=lambda table: right(table) * 4), _first_use.deferred():
        with ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(norm).result() == 8
        assert opdock.ops.load("grad_norm").native


def test_a_blocks_backward_kernel_is_tried_too():
    def swiglu(gate, up):
        return torch.nn.functional.silu(gate) * up

    swiglu.backward = lambda grad, gate, up: [grad, grad]
    with callables(swiglu=swiglu):
        _loading.kernel_for(definition("swiglu"), torch.device("cpu"))
        assert not opdock.ops.load("swiglu").native


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("op", [op for op in BUILT_IN if not definition(op).torch_serves])
def test_our_gpu_kernels_pass(caplog, monkeypatch, device, op):
    device, launched, launch = torch.device(device, 0), [], gpu._driver.Module.launch
    monkeypatch.setattr(gpu._driver.Module, "launch", lambda *a: launched.append(launch(*a)))
    _loading.kernel_for(definition(op), device)
    assert opdock.ops.load(op, device).native
    assert len(launched) >= 2
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


def users_op(alpha, reference=lambda x: 3 * x, examples=True, size=None):
    def native(launch, x):
        out = torch.empty_like(x)
        launch("NAME_kernel", x, x, out, alpha, size=size or len(x))
        return out

    sources = opdock.Sources(files=[SCAFFOLD])
    return opdock.Op(
        "tests::triple(Tensor x) -> Tensor",
        reference=reference,
        native=native,
        sources={"cuda": sources, "rocm": sources},
        examples=(lambda device: [(torch.randn(9, device=device),)]) if examples else None,
    )


@pytest.mark.sim
@pytest.mark.parametrize(("alpha", "is_native"), [(2.0, True), (5.0, False)])
def test_a_users_kernel_is_tried_on_its_first_example(alpha, is_native):
    state = torch.sim.get_rng_state()
    assert users_op(alpha)(torch.ones(2, device="sim")).tolist() == [3, 3]
    assert opdock.ops.load("tests::triple", "sim:0").native == is_native
    assert torch.equal(torch.sim.get_rng_state(), state)


@pytest.mark.sim
def test_a_random_reference_is_no_judge():
    assert users_op(5.0, torch.rand_like)(torch.ones(2, device="sim")).tolist() == [6, 6]


@pytest.mark.sim
def test_a_kernel_that_strays_raises_and_does_not_fall_back():
    with pytest.raises(gpu.KernelFault, match="outside a tensor"):
        users_op(2.0, size=10)(torch.ones(10, device="sim"))


@pytest.mark.sim
@pytest.mark.parametrize("examples", [True, False])
def test_a_binary_that_the_driver_rejects_gives_way(caplog, monkeypatch, examples):
    runtime = type(registry.ask("sim", "opdock_gpu_driver", isolated=False))
    load = runtime.load_binary
    monkeypatch.setattr(runtime, "load_binary", lambda self, image, i: load(self, image[:9], i))
    assert users_op(5.0, examples=examples)(torch.ones(2, device="sim")).tolist() == [3, 3]
    (line,) = caplog.messages
    assert "the binary is not for the emulator" in line
