import ctypes
import mmap
import platform
import sys

import pytest

import opdock
import opdock_cpu
from opdock_cpu import _capabilities, _cpuid, _processor
from opdock_cpu._processor import parse_cpuinfo

AVX2 = "sse2 avx avx2 fma f16c"
AVX512 = f"{AVX2} avx512f avx512bw avx512dq avx512vl"


@pytest.mark.parametrize(
    ("machine", "line", "level", "native"),
    [
        ("x86_64", "flags : sse2 avx", "x86_64", set()),
        ("x86_64", "flags : sse2 avx avx2", "x86_64", set()),
        ("x86_64", f"flags : {AVX2} avx512f", "avx2", set()),
        ("x86_64", f"flags : {AVX512}", "avx512", set()),
        ("x86_64", f"flags : {AVX512} avx512_bf16 avx512_fp16", "avx512", {"bf16", "fp16"}),
        ("aarch64", "Features : fp asimd asimdhp", "neon", {"fp16"}),
        ("aarch64", "Features : fp asimd asimdhp bf16", "neon", {"bf16", "fp16"}),
        ("riscv64", "isa : rv64gc", "riscv64", set()),
    ],
)
def test_level_and_native_formats_follow_the_features(machine, line, level, native):
    processor = parse_cpuinfo(f"processor : 0\n{line}\n\nprocessor : 1\n", machine)
    claims = _capabilities.of(processor)
    assert processor.levels[0] == level
    assert {name for name in claims if claims[name].support == "native"} == native | {"fp64"}
    assert claims["bf16"].support != "absent"


def test_an_arm_processor_is_named_by_its_maker():
    text = "CPU implementer\t: 0x41\nCPU part\t: 0xd40\n"
    assert parse_cpuinfo(text, "aarch64").name == "Arm core 0xd40"


def test_another_system_gets_a_reason_in_place_of_a_recipe(monkeypatch):
    monkeypatch.setattr(sys, "platform", "freebsd14")
    answer = opdock_cpu.opdock_recipes(opdock.Sources(files=[__file__]), "baseline")
    assert "no native kernels for freebsd14" in answer.reason


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
def test_what_windows_asks_of_the_processor_agrees_with_linux(monkeypatch):
    pages = []

    def function(code):
        page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        page.write(bytes.fromhex("4889f9") + code)  # mov rcx, rdi: where Windows puts an argument
        pages.append(page)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        return ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p)(address)

    monkeypatch.setattr(_cpuid, "_function", function)
    linux = _processor.this_processor()
    expected = linux.name, linux.features & set(_cpuid._BITS)
    assert _cpuid.name_and_features(*_cpuid.instructions()) == expected


@pytest.mark.parametrize(
    ("last_leaf", "without", "saved", "level"),
    [
        (7, None, 0xE7, "avx512"),
        (7, None, 0x7, "avx2"),  # the system does not save AVX-512's registers
        (7, None, 0x3, "x86_64"),
        (7, (7, 1, 30), 0xE7, "avx2"),  # AVX-512F without BW
        (7, (1, 2, 12), 0xE7, "x86_64"),  # a virtual machine that hides FMA
        (7, (1, 2, 27), None, "x86_64"),  # XGETBV itself would be illegal
        (6, None, 0xE7, "x86_64"),  # a leaf beyond the last holds another's bits
    ],
)
def test_on_windows_a_level_needs_both_the_processor_and_the_system(
    last_leaf, without, saved, level
):
    def cpuid(leaf, subleaf):
        registers = [last_leaf, 0, 0, 0] if leaf == 0 else [2**32 - 1] * 4
        if without and without[0] == leaf:
            registers[without[1]] &= ~(1 << without[2])
        return registers

    _, features = _cpuid.name_and_features(cpuid, lambda: saved or pytest.fail("illegal"))
    assert _processor.Processor("", "x86_64", features).levels[0] == level


@pytest.mark.parametrize(("bf16", "support"), [(b"\1\0\0\0", "native"), (bytes(4), "emulated")])
def test_a_mac_is_described_by_sysctl(bf16, support):
    answers = {"machdep.cpu.brand_string": b"Apple M2\0", "hw.optional.arm.FEAT_BF16": bf16}
    processor = _processor.apple_processor(lambda name: answers.get(name, b""), "aarch64")
    assert (processor.name, processor.levels) == ("Apple M2", ["neon", "aarch64"])
    assert _capabilities.of(processor)["bf16"].support == support


def test_a_macs_own_compiler_gets_no_flag_of_gnus_linker(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("opdock_cpu._platforms.machine", lambda: "aarch64")
    link = opdock_cpu.opdock_recipes(opdock.Sources(files=[__file__]), "neon")[0].steps[-1]
    assert link.command[1:] == ["-shared", "-mmacosx-version-min=11.0", "0.o", "-o", "kernel.dylib"]
