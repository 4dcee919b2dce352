"""A tiny kernel, built by the real CPU plugin."""

import ctypes

import opdock
from opdock import build, registry

SOURCE = """
#include <opdock/parallel.h>
#include "value.h"
OPDOCK_EXPORT int value() { return VALUE; }
"""
#: A program that prints where grad_norm would come from, with no build and no torch.
LOOK = """
from opdock import build, registry
cpu = registry.backend("cpu")
device = cpu.detection.devices[0]
found = build.Request(cpu, "grad_norm", cpu.kernels["grad_norm"], device).look_up()
print(found and found.origin)
"""


def write_kernel(folder, value=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "value.h").write_text(f"#define VALUE {value}\n")
    (folder / "kernel.cpp").write_text(SOURCE)
    return folder / "kernel.cpp"


def obtain(source, target="baseline", **options):
    sources = opdock.Sources(files=[str(source)], **options)
    return build.Request(registry.backend("cpu"), "tiny", sources, target).obtain()


def value_of(artifact):
    return ctypes.CDLL(str(artifact.path)).value()


def program(source):
    """The same from a new process. It prints the origin and the value, or the error."""
    return f"""
        import sys; sys.path.append({__file__.rpartition("/support")[0]!r})
        import opdock
        from support.building import obtain, value_of
        try:
            artifact = obtain({str(source)!r})
            print(artifact.origin, value_of(artifact))
        except opdock.BuildError as error:
            print(error)
    """
