"""What the processor computes in hardware. Converting to and from fp32 counts as emulation."""

from opdock import Capability
from opdock_cpu._processor import Processor

# Any one of these features, as /proc/cpuinfo spells them, makes the format native.
_INSTRUCTIONS = {
    "bf16": ("amx_bf16", "avx512_bf16", "bf16"),
    "fp16": ("amx_fp16", "avx512_fp16", "asimdhp"),
    "fp8": ("amx_fp8", "f8fma"),
}

_FIXED = {
    "fp64": Capability(support="native", reason="every processor that torch runs on has it"),
    "tf32": Capability(support="absent", reason="fp32 products on the CPU keep full precision"),
    "graphs": Capability(support="emulated", reason="a replay calls the function again"),
    "triton": Capability(support="absent", reason="Triton's releases have no CPU target"),
}


def of(processor: Processor) -> dict[str, Capability]:
    return {name: _arithmetic(name, processor) for name in _INSTRUCTIONS} | _FIXED


def _arithmetic(name: str, processor: Processor) -> Capability:
    for feature in _INSTRUCTIONS[name]:
        if feature in processor.features:
            return Capability(support="native", reason=f"the processor has {feature}")
    seen = "the processor has no" if processor.features else "this system does not list"
    return Capability(support="emulated", reason=f"{seen} {name} instructions; torch uses fp32")
