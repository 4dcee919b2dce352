import re
import subprocess
from pathlib import Path

import pytest

import opdock
from opdock import gpu
from opdock.extension import _needs
from support.extensions import counting_compiler, load, new_name, returning, write


def refusal(sources, **options):
    with pytest.raises(opdock.BuildError) as caught:
        load(sources, new_name(), **options)
    return caught.value


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"name": "a b; c"}, ValueError, "name must be letters"),
        ({"name": None}, TypeError, "name must be a str"),
        ({"sources": []}, ValueError, "at least one file"),
        ({"sources": [3]}, TypeError, "sources must hold"),
        ({"sources": ["gone.cpp"]}, opdock.BuildError, "gone.cpp"),
        ({"extra_cflags": ["-D\0"]}, ValueError, "extra_cflags holds a null"),
        ({"is_standalone": True}, ValueError, "is_python_module=False"),
        ({"sources": ["a.cu", "a.sycl"]}, ValueError, "both SYCL and CUDA"),
        ({"sources": ["a.cu"], "with_cuda": False}, ValueError, "cannot be False"),
        ({"libraries": ["--version"]}, ValueError, "no library's name"),
        ({"with_sycl": True}, opdock.BuildError, "no plugin compiles SYCL"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        opdock.load_extension(**{"name": "a", "sources": write(tmp_path / "a.cpp", "")} | arguments)


def test_a_compile_error_shows_the_first_errors_the_command_and_the_log(tmp_path):
    source = write(
        tmp_path / "a.cpp", "".join(f"int f{n}() {{ return no{n}; }}\n" for n in range(50))
    )
    found = refusal(source).found
    assert re.search(rf"{source}:1:\d+: error: .no0", found)
    assert f"-c {source}" in found
    assert "no49" not in found
    assert "no49" in Path(found.rpartition("log: ")[2]).read_text()


def test_a_standard_that_torch_refuses_is_one_line_and_no_compile(tmp_path, compiles):
    source = write(tmp_path / "a.cpp", "#include <torch/extension.h>")
    error = refusal(source, extra_cflags=["-O2 -std=c++14"])
    assert re.fullmatch(
        r"its flags ask for c\+\+14, and .* torch \S+ need c\+\+(17|20)", error.found
    )
    assert (error.fix, compiles()) == ("remove -std=c++14", 0)
    load(returning(source, 1), extra_cflags=["-std=c++14"])  # torch has no say here


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-w -U__GNUC__ -D__GNUC__=8", r"it is gcc 8\.\d+, and torch needs version 9"),
        ("-w -U__cplusplus -D__cplusplus=201500L", r"only a draft of c\+\+"),
        ("-std=c++99", r"cannot compile C\+\+(17|20)"),
    ],
)
def test_an_old_compiler_is_one_line_and_no_compile(tmp_path, monkeypatch, flags, cause):
    compiler, compiles = counting_compiler(tmp_path, flags)
    monkeypatch.setenv("CXX", str(compiler))
    error = refusal(write(tmp_path / "a.cpp", "#include <torch/version.h>"))
    assert re.fullmatch(f"{re.escape(str(compiler))}: .*{cause}.*", error.found)
    assert compiles() == 0


def test_missing_python_headers_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(_needs, "PYTHON_HEADERS", str(tmp_path))
    with pytest.raises(opdock.BuildError, match="python3-dev"):
        opdock.load_extension("a", write(tmp_path / "a.cpp", ""))


def test_a_library_that_is_no_module_says_how_to_load_it(tmp_path):
    with pytest.raises(opdock.BuildError, match="is_python_module=False"):
        opdock.load_extension(new_name(), returning(tmp_path / "a.cpp", 1))


def test_a_missing_symbol_is_named(tmp_path):
    error = refusal(returning(tmp_path / "a.cpp", "absent", "extern long absent;"))
    assert "undefined symbol: absent" in error.found


def test_a_compiler_with_a_newer_libstdcxx_than_the_process_has_both_named(tmp_path, monkeypatch):
    newer = tmp_path / "toolchain/libstdc++.so"
    versions = write(newer.with_name("versions"), "GLIBCXX_3.4.99 { novelty; };")
    text = write(tmp_path / "new.c", "long novelty;")
    options = ["-Wl,-soname,libstdc++.so.6", f"-Wl,--version-script={versions}"]
    subprocess.run(["gcc", "-shared", "-fPIC", text, *options, "-o", newer], check=True)
    monkeypatch.setenv("CXX", f"g++ -B{newer.parent}")
    source = returning(tmp_path / "a.cpp", "novelty", "extern long novelty;")
    error = refusal(source)
    op = opdock.Op(
        "tests::novel(Tensor x) -> Tensor",
        reference=abs,
        native=abs,
        sources={"cpu": opdock.Sources(files=[source], flags=["-fvisibility=default"])},
    )
    for fact in ("GLIBCXX_3.4.99", str(newer), gpu.mapped_library("libstdc++")):
        assert fact in error.found
        assert fact in opdock.ops.load(op.name).reason
