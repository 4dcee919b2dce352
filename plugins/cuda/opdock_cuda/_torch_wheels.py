"""PyTorch's published CUDA builds, for the command that installs one which fits.

The facts are from the matrices in PyTorch's RELEASE.md, and from the table in `torch.cuda`.
"""

from opdock import gpu

_X86 = ("linux-x86_64", "win-amd64")
_ARM = ("linux-aarch64",)

# The newest CUDA first: its index, the releases of torch, their platforms and their cubins.
_PUBLISHED = (
    ("cu130", "2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1", _X86, "75 80 86 90 100 120"),
    ("cu130", "2.11.0 2.12.1 2.13.0 2.14.1", _ARM, "80 90 100 110 120"),
    ("cu128", "2.7.1 2.11.0", _X86, "75 80 86 90 100 120"),
    ("cu128", "2.8.0 2.9.1 2.10.0", _X86, "70 75 80 86 90 100 120"),
    ("cu128", "2.11.0", _ARM, "80 90 100 120"),
    ("cu126", "2.8.0 2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1", _X86, "50 60 70 75 80 86 90"),
    ("cu126", "2.11.0 2.12.1 2.13.0 2.14.1", _ARM, "80 90"),
    ("cu124", "2.6.0", _X86, "50 60 70 75 80 86 90"),
    ("cu118", "2.6.0 2.7.1", _X86, "50 60 70 75 80 86 90"),
)


def for_driver(major: int) -> list[gpu.TorchWheel]:
    """A driver runs any build of its own major version of CUDA, and every older one."""
    return [
        gpu.TorchWheel(release, index, platforms, [f"sm_{each}" for each in cubins.split()])
        for index, releases, platforms, cubins in _PUBLISHED
        if int(index[2:-1]) <= major
        for release in releases.split()
    ]
