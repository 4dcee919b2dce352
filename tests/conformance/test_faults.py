"""Each check fails for the fault that it is there to find. These plugins are registered objects."""

import io
import itertools
import logging
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import opdock
from opdock import Capability, Detection, Device, Recipe, Sources, Step, Unavailable, hookspecs
from opdock.ops._definition import defined
from opdock.registry._op_names import BUILT_IN
from opdock.testing import BackendSuite, check_backend
from opdock.testing._conformance import capabilities, kernels, plan
from opdock.testing._conformance.check_runner import CheckRunner
from opdock.testing._conformance.subject import Subject

CARD = Device(index=0, name="card", arch="t1")
SOURCES = {"grad_norm": Sources(files=[__file__])}
COUNT = itertools.count()


def found(devices=(CARD,), device_type="cpu", **facts):
    return Detection(device_type=device_type, devices=devices, priority=-1, **facts)


def plugin(**hooks):
    """A hook is a function, or else its constant answer."""

    def hook(answer):
        return opdock.hookimpl(answer if callable(answer) else lambda: answer)

    hooks = {"detect": found(), **hooks}
    return SimpleNamespace(**{f"opdock_{name}": hook(each) for name, each in hooks.items()})


def outcome_of(check, **hooks):
    with opdock.register_backend("vendor", plugin(**hooks)):
        return CheckRunner("vendor", True, 60).run(check)


def assert_fails(outcome, cause):
    assert outcome.status == "failed", outcome
    assert cause in str(outcome)
    assert outcome.fix


def recipe(*command):
    return [Recipe(toolchain="cc", steps=[Step(command=command, output="kernel.so")])]


def sum_of_squares(table):
    return sum(grad.double().square().sum() for grad in table.grads)


class NamelessDriver(opdock.gpu.Driver):
    load_module = get_function = launch_kernel = "no_such_function"


class HalfDriver(opdock.gpu.Driver):
    load_module = get_function = launch_kernel = "getpid"


TWINS = [Device(index=i, name="card", uuid="same") for i in range(2)]
PAIR = [Device(index=i, name=f"card {i}") for i in range(2)]

BREACHES = [
    (
        "detect",
        "different answers",
        {"detect": lambda: found([Device(index=0, name=str(next(COUNT)))])},
    ),
    ("detect", "without a reason and a next step", {"detect": Unavailable(reason="none here")}),
    ("detect", "one UUID", {"detect": found(TWINS)}),
    (
        "detect",
        "cannot run",
        {"detect": found([Device(index=0, name="", arch="a", targets=["b"])])},
    ),
    ("detect", "MASK=1 does not show", {"detect": found(PAIR, visibility_variables=["MASK"])}),
    (
        "capabilities",
        "no reason",
        {"capabilities": {"fp64": Capability(support="native", reason="")}},
    ),
    ("kernels", "'adamw' would never run", {"kernels": {"adamw": print}}),
    ("kernels", "/no/such.cpp", {"kernels": {"adam": Sources(files=["/no/such.cpp"])}}),
    ("recipes", "no way to build", {"kernels": SOURCES}),
    (
        "recipes",
        "no build would be reused",
        {"kernels": SOURCES, "recipes": lambda: recipe(str(next(COUNT)))},
    ),
    ("targets", "does not exist", {"targets": lambda requested: [requested or "t1"]}),
    ("targets", "its own default", {"targets": lambda requested: [] if requested else ["t1"]}),
    ("targets", "no default", {"targets": []}),
    ("gpu_driver", "gives no driver", {"gpu_driver": "libvendor.so"}),
    ("gpu_driver", "no_such_function", {"gpu_driver": lambda: NamelessDriver(None)}),
    ("gpu_driver", "no use_device", {"gpu_driver": lambda: HalfDriver(None)}),
    ("toolchains", "must be Toolchain", {"toolchains": ["gcc"]}),
    ("libraries", "ZeroDivisionError", {"libraries": lambda: 1 / 0}),
    ("usage", "0 answer(s) for 1 device(s)", {"usage": []}),
    ("usage", "from 0 to 100", {"usage": [opdock.Usage(utilization=250)]}),
    ("usage", "without a reason and a next step", {"usage": [Unavailable(reason="lost")]}),
    ("find_library", "not its vendor's", {"find_library": Unavailable(reason="no", fix="none")}),
    (
        "extension_compiler",
        "/no/such/cc",
        {"extension_compiler": hookspecs.ExtensionCompiler(name="cc", command=["/no/such/cc"])},
    ),
]


@pytest.mark.parametrize(("hook", "cause", "hooks"), BREACHES, ids=[each[1] for each in BREACHES])
def test_a_breach_of_a_hooks_contract(hook, cause, hooks):
    assert_fails(outcome_of(f"hook:opdock_{hook}", **hooks), cause)


def test_the_checks_follow_the_hooks_the_capabilities_and_the_ops():
    assert {f"opdock_{each[0]}" for each in BREACHES} == set(plan.HOOK_NAMES)
    assert set(capabilities.TRIALS) == set(hookspecs.CAPABILITIES)
    assert tuple(sorted(name for name in defined if "::" not in name)) == BUILT_IN
    subject = Subject("cpu", True)
    assert [hook for hook in plan.HOOK_NAMES if subject.arguments_for(hook) is None] == []


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"device_type": "abacus"}, "torch cannot use abacus"),
        ({"device_type": "cuda"}, "torch cannot use cuda"),
        ({"communication_backend": "pigeon"}, "no backend 'pigeon'"),
    ],
)
def test_devices_that_torch_does_not_have(facts, cause):
    assert_fails(outcome_of("devices", detect=found(**facts)), cause)


def claim(name, support="native"):
    return outcome_of(
        f"capability:{name}", capabilities={name: Capability(support=support, reason="it says so")}
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [("graphs", "records no graphs"), ("tf32", "does not change"), ("triton", "falsely")],
)
def test_a_capability_that_the_cpu_lacks(name, cause, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # it has tf32 on a few processors
    assert_fails(claim(name), cause)
    assert claim(name, "absent").status == "passed"


@pytest.mark.parametrize("name", ["bf16", "fp16", "fp8"])
def test_an_emulated_format_that_is_claimed_as_native(name, monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text("flags\t: sse2 avx2 f16c\n")
    monkeypatch.setattr(capabilities, "CPUINFO", tmp_path / "cpuinfo")
    assert_fails(claim(name), "claimed as native on cpu (it says so), falsely")
    assert claim(name, "emulated").status == "passed"


def test_a_format_that_is_computed_in_a_coarser_one(monkeypatch):
    monkeypatch.setattr(
        torch.Tensor,
        "to",
        lambda self, _: self.float().double() if _ == torch.device("cpu") else self,
    )
    assert_fails(claim("fp64"), "relative error")


def norm_with(kernel):
    return outcome_of("op:grad_norm", kernels={"grad_norm": kernel})


def test_the_backends_own_kernel_is_checked_and_dispatch_is_restored():
    calls = []
    outcome = norm_with(lambda table: calls.append(table) or sum_of_squares(table))
    assert (outcome.status, "(plugin)" in outcome.summary) == ("passed", True)
    assert len(calls) >= 4
    with opdock.register_backend("vendor", plugin(kernels={"grad_norm": calls.append})):
        CheckRunner("vendor", True, 60).run("op:grad_norm")
        count = len(calls)
        assert opdock.ops.grad_norm([torch.full((4,), 2.0)]).item() == 4
    assert len(calls) == count


def test_a_kernel_that_is_wrong_in_one_dtype_only():
    outcome = norm_with(
        lambda t: sum_of_squares(t) * (1.001 if t.grads[0].dtype == torch.half else 1)
    )
    assert_fails(outcome, "wrong in 1 of")
    assert "float16" in outcome.found


def test_a_compiled_kernel_that_is_wrong_fails_the_pytest_suite(tmp_path):
    import opdock_cpu

    source = tmp_path / "grad_norm.cpp"
    source.write_text(
        "#include <opdock/parallel.h>\nOPDOCK_EXPORT double opdock_grad_norm() { return 1; }\n"
    )

    class Suite(BackendSuite):
        backend = "vendor"

    Suite.plugin = plugin(
        detect=opdock_cpu.opdock_detect,
        recipes=opdock_cpu.opdock_recipes,
        kernels={"grad_norm": Sources(files=[source])},
    )
    Suite.setup_class()
    try:
        Suite().test_conforms("hook:opdock_kernels")
        with pytest.raises(pytest.fail.Exception, match=r"(?s)grad_norm is wrong.*built.*fix:"):
            Suite().test_conforms("op:grad_norm")
    finally:
        Suite.teardown_class()
    assert "vendor" not in [each.name for each in opdock.backends()]


def test_a_kernel_that_raises_or_prints():
    assert_fails(norm_with(lambda table: table.missing), "AttributeError")
    assert_fails(norm_with(lambda table: print("hi") or sum_of_squares(table)), "printed 'hi'")


def test_a_kernel_that_does_not_compile_is_not_excused_by_the_reference():
    outcome = outcome_of("op:grad_norm", kernels=SOURCES, recipes=recipe("false"))
    assert_fails(outcome, "cannot be loaded")


def test_examples_that_never_reach_the_kernel():
    op = opdock.Op(
        "conformance::shy(Tensor x) -> Tensor",
        reference=torch.neg,
        native=print,
        sources={},
        examples=lambda device: [(torch.ones(3, dtype=torch.float64),)],
    )
    assert_fails(outcome_of(f"op:{op.name}", kernels={op.name: torch.abs}), "only the reference")


def test_a_kernel_whose_threads_are_lost_in_a_fork(monkeypatch):
    monkeypatch.setattr(kernels, "_FORK_GRACE", 0.2)
    with ThreadPoolExecutor(1) as pool:
        outcome = norm_with(lambda table: pool.submit(sum_of_squares, table).result())
    assert_fails(outcome, "fails in a forked child")
    assert "no answer" in outcome.found


def test_a_hook_that_starts_a_thread():
    with ThreadPoolExecutor(1) as pool:
        outcome = outcome_of("fork-safety", gpu_driver=lambda: pool.submit(list).result() or None)
    assert_fails(outcome, "starts threads")


def test_a_hook_that_starts_a_driver_which_refuses_a_forked_child():
    started_by = []

    def detect():
        is_spoilt = started_by and started_by[0] != os.getpid()
        return opdock.Broken(reason="started before the fork") if is_spoilt else found()

    assert outcome_of("fork-safety", detect=detect).status == "passed"
    outcome = outcome_of(
        "fork-safety", detect=detect, gpu_driver=lambda: started_by.append(os.getpid())
    )
    assert_fails(outcome, "started before the fork")


def test_prints_and_warnings_break_silence_and_logging_and_native_noise_do_not():
    loud = outcome_of(
        "silence",
        toolchains=lambda: print("probing", file=sys.stderr),
        libraries=lambda: warnings.warn("old driver", stacklevel=1),
    )
    assert_fails(loud, "opdock_toolchains: it printed 'probing'")
    assert_fails(loud, "opdock_libraries: it warned 'old driver'")
    quiet = outcome_of(
        "silence",
        toolchains=lambda: logging.getLogger("vendor").warning("old driver"),
        libraries=lambda: os.write(1, b"noise\n") and None,
    )
    assert quiet.status == "passed"


def test_a_hook_may_ask_standard_output_for_its_descriptor_and_wrap_it_anew():
    def libraries():
        os.isatty(sys.stdout.fileno())
        print("banner", file=io.TextIOWrapper(sys.stdout.detach()), flush=True)

    assert_fails(outcome_of("silence", libraries=libraries), "it printed 'banner'")


def failures(name, **options):
    return [each.check for each in check_backend(name, [], **options) if each.status == "failed"]


def test_an_absent_backend_fails_only_if_its_device_is_wanted():
    with opdock.register_backend(
        "vendor", plugin(detect=Unavailable(reason="none", fix="buy one"))
    ):
        assert failures("vendor") == ["backend"]
        assert failures("vendor", use_device=False) == []


def test_one_fault_that_breaks_a_backend_is_one_failure():
    with opdock.register_backend("vendor", plugin(kernels=lambda: 1 / 0)):
        assert failures("vendor") == ["backend"]


def test_a_plugin_for_a_newer_contract_never_passes():
    newer = plugin()
    newer.OPDOCK_CONTRACT = hookspecs.CONTRACT_VERSION + 1
    with opdock.register_backend("vendor", newer):
        assert failures("vendor", use_device=False) == ["backend"]


def adam_that(step=None, options=None):
    """The reference, with some of its arguments' fields replaced."""

    def kernel(table, given_step, given_options):
        changed = given_step._replace(**step or {}), given_options._replace(**options or {})
        defined["adam"].reference(table, *changed)

    return {"adam": kernel}


def rms_norm_that(change):
    def kernel(*arguments):
        out, *rest = defined["rms_norm"].reference(*arguments)
        return [change(out, *arguments), *rest]

    return {"rms_norm": kernel}


OVERSIGHTS = {
    "skip": (adam_that(step={"skip": None}), "some options"),
    "rounding": (adam_that(step={"stochastic_rounding": False}), "bf16 weights moved by 0, not"),
    "coupled decay": (adam_that(options={"decoupled_weight_decay": True}), "some options"),
    "dtype": (rms_norm_that(lambda out, *_: out.float()), "gives torch.float32 as result 0"),
    "no weight": (
        rms_norm_that(lambda out, x, w, *_: out * (2 if w is None else 1)),
        "some options",
    ),
    "which result": (rms_norm_that(lambda out, *_: out * 2), "values of result 0 differ"),
}


@pytest.mark.parametrize(("given", "cause"), OVERSIGHTS.values(), ids=OVERSIGHTS)
def test_a_kernel_that_overlooks_an_option_fails(given, cause):
    assert_fails(outcome_of(f"op:{next(iter(given))}", kernels=given), cause)


def test_a_users_examples_that_miss_the_kernel_and_its_wrong_gradients_are_named():
    def outcome(factor):
        def kernel(x, weight):
            return x * weight

        kernel.backward = lambda grad, out, x, weight: (grad * weight, grad * x * factor)
        opdock.Op(
            "checked::product(Tensor x, Tensor weight) -> Tensor",
            reference=torch.mul,
            sources={"vendor": kernel},
            examples=lambda _: [(torch.ones(3, dtype=d),) * 2 for d in (torch.float, torch.half)],
        )
        return outcome_of("op:checked::product")

    assert "did not reach the kernel: (3,), (3,), float16 (not in dtypes" in str(outcome(1))
    assert_fails(outcome(2), "the gradient of weight")
