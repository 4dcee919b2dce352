import sys

import pytest

import opdock
import opdock_cpu
from opdock_cpu import _capabilities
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
