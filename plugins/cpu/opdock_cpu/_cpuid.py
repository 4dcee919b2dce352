"""Asks an x86-64 processor itself. Windows lists AVX2 and AVX-512F, but not FMA, F16C or BW."""

import ctypes
import mmap
import struct
from collections.abc import Callable, Sequence

#: Takes a leaf and a subleaf, and gives EAX, EBX, ECX and EDX.
Cpuid = Callable[[int, int], Sequence[int]]

# Functions of one argument, in rcx. The first reads and writes the four registers there.
CPUID_CODE = bytes.fromhex(
    "53 4989c8"  # push rbx; mov r8, rcx
    "418b00 418b4808 0fa2"  # mov eax, [r8]; mov ecx, [r8+8]; cpuid
    "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx
    "5b c3"  # pop rbx; ret
)
XGETBV_CODE = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret

# The registers that the system must save for a thread, as XGETBV reports them.
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000
# The leaf, the subleaf, the register and the bit; then the state that it needs.
_BITS = {
    "fma": (1, 0, 2, 12, _YMM),
    "avx": (1, 0, 2, 28, _YMM),
    "f16c": (1, 0, 2, 29, _YMM),
    "avx2": (7, 0, 1, 5, _YMM),
    "avx512f": (7, 0, 1, 16, _ZMM),
    "avx512dq": (7, 0, 1, 17, _ZMM),
    "avx512bw": (7, 0, 1, 30, _ZMM),
    "avx512vl": (7, 0, 1, 31, _ZMM),
    "avx512_fp16": (7, 0, 3, 23, _ZMM),
    "avx512_bf16": (7, 1, 0, 5, _ZMM),
    "amx_bf16": (7, 0, 3, 22, _TILES),
    "amx_fp16": (7, 1, 0, 21, _TILES),
}
_HAS_XGETBV = 27
_NAME_LEAVES = (0x80000002, 0x80000003, 0x80000004)


def name_and_features(cpuid: Cpuid, xgetbv: Callable[[], int]) -> tuple[str, frozenset[str]]:
    last_leaf = cpuid(0, 0)[0]
    saved = xgetbv() if cpuid(1, 0)[2] >> _HAS_XGETBV & 1 else 0
    features = frozenset(
        name
        for name, (leaf, subleaf, register, bit, state) in _BITS.items()
        if leaf <= last_leaf
        and saved & state == state
        and cpuid(leaf, subleaf)[register] >> bit & 1
    )
    name = b"".join(struct.pack("4I", *cpuid(leaf, 0)) for leaf in _NAME_LEAVES)
    return " ".join(name.partition(b"\0")[0].decode("ascii", "replace").split()), features


def instructions() -> tuple[Cpuid, Callable[[], int]]:
    run_cpuid, run_xgetbv = _function(CPUID_CODE), _function(XGETBV_CODE)

    def cpuid(leaf: int, subleaf: int) -> Sequence[int]:
        registers = (ctypes.c_uint32 * 4)(leaf, 0, subleaf, 0)
        run_cpuid(registers)
        return registers[:]

    return cpuid, lambda: run_xgetbv(None)


def _function(code: bytes) -> Callable[[object], int]:
    """The page is written first, and then made executable: it is never both."""
    commit_and_reserve, read_write, execute_read = 0x3000, 0x04, 0x20
    kernel32, size = ctypes.CDLL("kernel32"), ctypes.c_size_t(mmap.PAGESIZE)
    kernel32.VirtualAlloc.restype = ctypes.c_void_p
    page = kernel32.VirtualAlloc(None, size, commit_and_reserve, read_write)
    ctypes.memmove(page, code, len(code))
    before = ctypes.byref(ctypes.c_uint32())
    if not kernel32.VirtualProtect(ctypes.c_void_p(page), size, execute_read, before):
        raise OSError("this process may not run new code")
    return ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p)(page)
