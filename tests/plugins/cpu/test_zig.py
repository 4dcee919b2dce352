"""The compiler that comes as a wheel."""

import platform
import re
import subprocess

import pytest

import opdock
import opdock_cpu
from opdock_cpu import _run_zig, _zig
from support.building import obtain, value_of, write_kernel
from support.programs import ROOT
from support.tools import package, program

STEP = """
    import torch, opdock
    p = torch.ones(70_000); p.grad = torch.ones_like(p)
    opdock.optim.AdamW([p], lr=0.5, weight_decay=0).step()
    torch.testing.assert_close(p, torch.full_like(p, 0.5))
    print(opdock.ops.load("adam").origin)
"""


@pytest.fixture(autouse=True)
def _no_other_compiler(tmp_path, monkeypatch):
    package("ziglang")
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("opdock_cpu._toolchain._NAMES", ())


def test_with_nothing_on_path_a_step_is_native_and_the_report_says_how(site):
    assert site.run(STEP, PATH="", OPDOCK_REQUIRE_NATIVE=1).stdout == "built\n"
    cpu = site.report(PATH="", OPDOCK_DISABLE="cuda,rocm,sim")["backends"]["cpu"]
    ((name, version, rejected),) = [
        (t["name"], t["version"], t["rejected"]) for t in cpu["toolchains"]
    ]
    assert (name, version[0].isdigit(), rejected) == ("ziglang", True, "")
    assert {op["name"]: op["status"] for op in cpu["ops"]}["adam"] == "cached"


def test_a_missing_compilers_fix_is_the_extra(site):
    site.hide("ziglang")
    said = site.opdock("build", "adam", "--backend", "cpu", PATH="", status=1).stderr
    assert re.search(r'no C\+\+ compiler.*\n.*pip install "ziglang', said)


def test_it_comes_after_the_systems_compilers_and_never_replaces_cxx(site, tmp_path):
    code = f"""
        import opdock, opdock_cpu
        answer = opdock_cpu.opdock_recipes(opdock.Sources(files=[{__file__!r}]), "baseline")
        print(*(recipe.toolchain for recipe in answer))
    """
    assert re.fullmatch(r"/\S+( /\S+)* ziglang\n", site.run(code).stdout)
    assert site.run(code, CXX="g++").stdout == f"{program('g++')}\n"


def test_a_users_op_follows_its_headers_from_any_folder_with_the_same_bytes(tmp_path, monkeypatch):
    built = []
    for name, value in (("plain", 1), ("a b,'$(touch hit)", 1), ("plain", 2)):
        monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / name / "cache"))
        built.append(obtain(write_kernel(tmp_path / name, value)))
        assert (built[-1].toolchain, built[-1].origin) == ("ziglang", "built")
        assert value_of(built[-1]) == value
    assert built[0].path.name == built[1].path.name


def test_a_link_that_needs_the_cxx_library_is_made_again_with_it(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(subprocess, "call", lambda command: commands.append(command) or 1)
    monkeypatch.setattr(_run_zig.os, "environ", dict(_run_zig.os.environ))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.cpp").write_text('[[gnu::visibility("default")]] int* f() { return new int; }')
    sources = opdock.Sources(files=[tmp_path / "k.cpp"])
    compile_step, link_step = opdock_cpu.opdock_recipes(sources, "baseline")[0].steps
    subprocess.run(compile_step.command, check=True)
    arguments = link_step.command[link_step.command.index(_zig.find()) :]
    assert _run_zig.main(*arguments) == 1
    assert [command[1] for command in commands] == ["c++"]


def test_a_symbol_that_nothing_defines_is_named(tmp_path):
    source = write_kernel(tmp_path)
    source.write_text(f"int absent();{source.read_text()}".replace("VALUE", "absent()"))
    with pytest.raises(opdock.BuildError, match="undefined symbol: absent"):
        obtain(source)


@pytest.mark.soak  # zig first compiles libc++
def test_a_users_op_may_use_the_standard_library(tmp_path):
    source = write_kernel(tmp_path)
    source.write_text("""
        #include <opdock/parallel.h>
        #include <stdexcept>
        #include <vector>
        static std::vector<int> values(3, 7);
        OPDOCK_EXPORT int value() {
          try { return values.at(3); } catch (const std::out_of_range&) { return values[2]; }
        }
    """)
    assert value_of(obtain(source)) == 7


def test_with_no_home_zig_keeps_its_cache_in_the_builds_folder(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file is in the way")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CACHE_HOME", "ZIG_GLOBAL_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert obtain(write_kernel(tmp_path), "windows-x86_64/baseline").path.suffix == ".dll"


def test_cxx_is_passed_over_for_a_named_platform_with_a_line(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "g++")
    assert obtain(write_kernel(tmp_path), "windows-x86_64/avx2").toolchain == "ziglang"
    assert "CXX is passed over, since kernels for windows-x86_64" in caplog.text


@pytest.mark.parametrize(("text", "has_constructor"), [("1", False), ("f()", True)])
def test_a_windows_library_with_a_constructor_gets_the_runtime_that_calls_it(
    tmp_path, monkeypatch, text, has_constructor
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.cpp").write_text(f"int f(); int x = {text};")
    sources = opdock.Sources(files=[tmp_path / "k.cpp"])
    compile_step, link_step = opdock_cpu.opdock_recipes(sources, "windows-x86_64/avx2")[0].steps
    subprocess.run(compile_step.command, check=True)
    links = list(_run_zig._quicker_links(link_step.command))
    assert any("-nostdlib" in each for each in links) != has_constructor


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
@pytest.mark.parametrize("size", [4096, 4104, 8192, 5 * 4096 - 8])
def test_the_stack_probe_touches_a_frames_pages_in_order_and_no_others(tmp_path, size):
    """It runs on a stack whose pages fault once each, as Windows' guard page does."""
    (tmp_path / "probe.s").write_text(_run_zig._STACK_PROBE)
    (tmp_path / "main.c").write_text(r"""
        #include <signal.h>
        #include <stdio.h>
        #include <sys/mman.h>
        static char *top, other_stack[1 << 16];
        static void grow(int number, siginfo_t* fault, void* context) {
          long page = (top - 1 - (char*)fault->si_addr) / 4096;
          printf("%ld ", page);
          mprotect(top - (page + 1) * 4096, 4096, PROT_READ | PROT_WRITE);
        }
        int main(void) {
          top = (char*)mmap(0, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + (1 << 20);
          sigaltstack(&(stack_t){other_stack, 0, sizeof other_stack}, 0);
          struct sigaction action = {.sa_sigaction = grow, .sa_flags = SA_SIGINFO | SA_ONSTACK};
          sigaction(SIGSEGV, &action, 0);
          long a = SIZE, c = 1, d = 2;
          __asm__ volatile("xchg %3, %%rsp; call ___chkstk_ms; xchg %3, %%rsp"
                           : "+a"(a), "+c"(c), "+d"(d) : "b"(top) : "memory", "cc");
          return a != SIZE || c != 1 || d != 2;
        }
    """)
    command = [program("gcc"), f"-DSIZE={size}", "-Wl,-z,noexecstack", "main.c", "probe.s"]
    subprocess.run(command, cwd=tmp_path, check=True)
    pages = subprocess.check_output([tmp_path / "a.out"], text=True).split()
    assert list(map(int, pages)) == list(range(-(-size // 4096)))


def test_the_fix_names_the_release_that_the_extra_does():
    assert _zig.FIX.removeprefix("pip install ") in (ROOT / "pyproject.toml").read_text()
