"""Each kind of extension that cpp_extension.load builds."""

import inspect
import re
import subprocess

import pytest
import torch

import opdock
from support.extensions import ODD, load, new_name, returning, value, write
from support.programs import ROOT
from support.tools import program

MODULE = """
#include <Python.h>
#include "value.h"
#define JOIN(a, b) a##b
#define ENTRY(name) JOIN(PyInit_, name)
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", nullptr, -1};
PyMODINIT_FUNC ENTRY(TORCH_EXTENSION_NAME)() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "value", VALUE);
  return module;
}
"""


@pytest.mark.filterwarnings("ignore")  # torch's builder imports setuptools
def test_it_takes_the_arguments_of_torch_in_their_order():
    from torch.utils import cpp_extension

    theirs = inspect.signature(cpp_extension.load).parameters.values()
    ours = inspect.signature(opdock.load_extension).parameters.values()
    shared = [(each.name, each.default) for each in ours if each.name in {p.name for p in theirs}]
    assert shared == [(each.name, each.default) for each in theirs]


@pytest.mark.slow
def test_the_examples_in_the_manual_run(tmp_path, monkeypatch):
    """They hold the suite's one compile of torch/extension.h: pybind11 and TORCH_LIBRARY."""
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs/extensions.md").read_text()
    for name, text in re.findall(r"```cpp\n// (\S+)\n(.*?)```", manual, re.DOTALL):
        write(tmp_path / name, text)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    x, y = torch.randn(2, 5)
    torch.testing.assert_close(names["ext"].axpy(x, y, 3.0), 3 * x + y)
    torch.testing.assert_close(torch.ops.my_ops.axpy(x, y, 3.0), 3 * x + y)
    with pytest.raises(RuntimeError, match="must match the size"):
        names["ext"].axpy(x, y[:2], 1.0)


def test_editing_a_header_rebuilds_and_undoing_the_edit_does_not(tmp_path, compiles):
    name, source = new_name(), write(tmp_path / "module.cpp", MODULE)
    modules = []
    for number in (1, 2, 1):
        write(tmp_path / "include/value.h", '#include "deep/er.h"')
        write(tmp_path / "include/deep/er.h", f"#define VALUE {number}")
        modules.append(opdock.load_extension(name, source, [f"-I{tmp_path}/include"]))
    assert [each.value for each in modules] == [1, 2, 1]
    assert modules[2] is modules[0]
    assert compiles() == 2


@pytest.mark.parametrize("compiler", ["ccache g++", "clang++"])
def test_paths_stay_paths(tmp_path, monkeypatch, compiler):
    program(compiler.split()[0])
    folder = tmp_path / ODD
    source = returning(folder / f"{ODD}.cpp", "A + B", '#include "a.h"\n#include <b.h>')
    write(folder / "one/a.h", "#define A 40")
    write(folder / "two/b.h", "#define B 2")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    options = {"extra_include_paths": ["one"], "extra_cflags": [f"-I{folder}/two"]}
    assert value(source.name, build_directory=folder / "built", **options) == 42
    assert list((folder / "built").rglob("*.so"))
    assert not list(tmp_path.rglob("RAN"))


def test_flags_are_split_as_torch_splits_them_and_never_expanded(tmp_path):
    source = returning(tmp_path / "a.cpp", "A + B + sizeof(TEXT)")
    flags = ["-DA=100 -DB=200", """-DTEXT='"$HOME `id` $in"'"""]
    assert value(source, extra_cflags=flags) == 300 + len("$HOME `id` $in") + 1


@pytest.mark.parametrize(
    "flags",
    ["-Xlinker -L. -ltwo", "-L. -l:libtwo.a", "-Wl,--whole-archive,{}/libtwo.a,--no-whole-archive"],
)
def test_sources_with_one_name_and_a_changing_archive_are_all_linked(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    main = returning(tmp_path / "a/x.cpp", "one() + two()", "long one(); long two();")
    other = write(tmp_path / "b/x.cpp", "long one() { return 1; }")
    for number in (10, 20):
        write(tmp_path / "two.cpp", f"long two() {{ return {number}; }}")
        subprocess.run("g++ -fPIC -c two.cpp && ar rc libtwo.a two.o", shell=True, check=True)
        assert value([main, other], extra_ldflags=[flags.format(tmp_path)]) == number + 1


def test_a_standalone_program_finds_torch_by_itself(tmp_path, capfd):
    text = """
        #include <c10/util/thread_name.h>
        int main() { c10::setThreadName("x"); int unused; return 7; }
    """
    source = write(tmp_path / "main.cpp", text)
    path = load(source, is_standalone=True, extra_cflags=["-Wall"], verbose=True)
    assert subprocess.run([path], env={}, check=False).returncode == 7
    assert re.search(r"-c \S+main\.cpp.*unused variable", capfd.readouterr().err, re.DOTALL)


def test_a_named_build_directory_follows_the_umask(tmp_path, monkeypatch):
    monkeypatch.delenv("OPDOCK_CACHE_DIR")
    (usual := tmp_path / "usual").mkdir()
    assert value(returning(tmp_path / "a.cpp", 3), build_directory=tmp_path / "built") == 3
    modes = {each.stat().st_mode for each in (tmp_path / "built", tmp_path / "built/v1")}
    assert modes == {usual.stat().st_mode}
