"""Whole programs: a native step, or else the reference and one message."""

import pytest

from support.programs import good_plugin, script

STEP = """
    import torch, opdock
    p = torch.ones(70_000); p.grad = torch.ones_like(p)
    def step():
        opdock.ops.adam([p], [p.grad], [p * 0], [p * 0], [torch.tensor(0.0)], lr=0.25)
    step(), step(), opdock.ops.grad_norm([p])
    torch.testing.assert_close(p, torch.full_like(p, 0.5))
    print(opdock.ops.load("adam").origin)
"""


@pytest.mark.parametrize("fault", ["no compiler", "failing compiler", "no plugin"])
def test_the_reference_serves_with_one_message(site, tmp_path, fault):
    failing = script(tmp_path / "cc", r"printf 'Fehler: \374berlauf error\n' >&2; exit 4")
    variables, cause, fix = {
        "no compiler": ({"PATH": ""}, "no C++ compiler", "install g++"),
        "failing compiler": ({"CXX": failing}, r"\xfcberlauf error", "opdock report"),
        "no plugin": ({"OPDOCK_DISABLE": "cpu"}, "no working plugin", "extra"),
    }[fault]
    site.hide("ziglang")
    done = site.run(STEP, **variables)
    assert done.stdout == "reference\n"
    assert done.stderr.count("opdock:") == (2 if fault == "failing compiler" else 1)  # one log each
    assert cause in done.stderr
    assert fix in done.stderr


def test_requiring_native_makes_that_an_error(site):
    code = """
        import opdock, pytest
        with pytest.raises(opdock.BuildError, match="(?s)OPDOCK_REQUIRE_NATIVE.*no C.. compiler"):
            opdock.get_accelerator().load_op("adam")
    """
    site.hide("ziglang")
    assert site.run(code, PATH="", OPDOCK_REQUIRE_NATIVE=1).stderr == ""


def test_a_build_hook_that_crashes_costs_only_its_backend(site):
    crash = """
        @opdock.hookimpl
        def opdock_kernels():
            return {"adam": opdock.Sources(files=[__file__])}
        @opdock.hookimpl
        def opdock_recipes():
            import ctypes; ctypes.string_at(0)
    """
    site.install("vendor", good_plugin(99), crash)
    done = site.run("""
        import opdock
        print(opdock.get_accelerator().load_op("adam").origin, opdock.get_accelerator().name)
        print({each.name: each.state for each in opdock.backends()}["vendor"])
    """)
    assert done.stdout == "reference vendor\nbroken\n"
    assert "opdock_recipes was killed by SIGSEGV" in done.stderr


def test_kernels_use_torchs_threads_and_survive_a_fork(site):
    checks = """
    import os, signal, warnings
    def threads():
        return len(os.listdir("/proc/self/task"))
    torch.set_num_threads(3)
    big = torch.ones(1 << 20).add_(1)
    before = threads()
    step()
    assert threads() == before, "a second pool of threads started"
    lists = [p], [p.grad], [p * 0], [p * 0], [torch.tensor(0.0)]
    warnings.simplefilter("ignore")
    if (child := os.fork()) == 0:
        signal.alarm(60)
        opdock.ops.adam(*lists, lr=0.25)
        os._exit(int(abs(p[-1].item()) > 1e-5))
    assert os.waitpid(child, 0)[1] == 0
    assert torch.tensor(1e-40).mul(1).item() != 0, "loading changed how denormals are handled"
    """
    assert site.run(STEP + checks).stdout == "built\n"


def test_a_kernel_starts_as_many_threads_as_torch_is_set_to_unless_it_is_forked(site):
    """Small tensors, so that torch itself starts none. opdock is first imported after the fork."""
    code = """
        import os, signal, torch, warnings
        warnings.simplefilter("ignore")
        torch.set_num_threads(5)
        def threads_started():
            import opdock
            grads = [torch.ones(1000) for _ in range(400)]
            opdock.ops.load("grad_norm")
            before = len(os.listdir("/proc/self/task"))
            assert opdock.ops.grad_norm(grads).item() > 600
            return len(os.listdir("/proc/self/task")) - before
        if (child := os.fork()) == 0:
            os._exit(threads_started())
        print(os.waitpid(child, 0)[1], threads_started())
    """
    assert site.run(code).stdout == "0 4\n"
