"""An op's own flags cannot spoil the cache or the process."""

import subprocess
import sys

import pytest

import opdock
import opdock_cpu
from support.building import obtain, value_of, write_kernel


@pytest.mark.parametrize(
    "form", ["-I{}", "-I {}", "-isystem {}", "-iquote{}", "-include {}/value.h"]
)
def test_a_header_that_only_a_flag_leads_to_counts(tmp_path, form):
    source = write_kernel(tmp_path / "headers", 1).rename(tmp_path / "kernel.cpp")
    if form.startswith("-include"):
        source.write_text(source.read_text().replace('#include "value.h"', ""))
    flags = [word.format(tmp_path / "headers") for word in form.split()]
    assert value_of(obtain(source, flags=flags)) == 1
    write_kernel(tmp_path / "headers", 2)
    assert value_of(obtain(source, flags=flags)) == 2


@pytest.mark.parametrize("flag", ["-march=native", "-mcpu=native"])
def test_code_for_this_processor_alone_is_never_filed_under_a_level(tmp_path, flag):
    with pytest.raises(opdock.BuildError, match=f"{flag} would.*\n.*take it out"):
        obtain(write_kernel(tmp_path), flags=[flag])


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast", "-funsafe-math-optimizations"])
def test_fast_maths_in_a_kernel_leaves_the_programs_small_numbers_alone(tmp_path, flag):
    source = write_kernel(tmp_path)
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(float('1e-310') * 2)"
    command = [sys.executable, "-IS", "-c", code, obtain(source, flags=[flag]).path]
    assert subprocess.check_output(command, text=True) == "2e-310\n"
    recipes = opdock_cpu.opdock_recipes(opdock.Sources(files=[source], flags=[flag]), "baseline")
    assert flag in recipes[0].steps[0].command
