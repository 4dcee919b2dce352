"""PyTorch's published ROCm builds, for the command that installs one which fits.

The facts are from the matrix in PyTorch's RELEASE.md, and from PYTORCH_ROCM_ARCH in its builds.
"""

from opdock import gpu

_IN_6_2 = "gfx900 gfx906 gfx908 gfx90a gfx942 gfx1030 gfx1100"
_IN_6_3 = f"{_IN_6_2} gfx1101 gfx1102 gfx1200 gfx1201"
_IN_7 = f"{_IN_6_3} gfx950 gfx1150 gfx1151"

# The newest ROCm first: its index, the releases of torch, and their targets.
_PUBLISHED = (
    ("rocm7.2", "2.13.0 2.14.1", f"{_IN_7} gfx1103"),
    ("rocm7.2", "2.11.0 2.12.1", _IN_7),
    ("rocm7.1", "2.10.0", _IN_7),
    ("rocm6.4", "2.8.0 2.9.1", _IN_6_3),
    ("rocm6.3", "2.7.1", _IN_6_3),
    ("rocm6.2.4", "2.6.0", _IN_6_2),
)


def published(before_major: int | None = None) -> list[gpu.TorchWheel]:
    return [
        gpu.TorchWheel(release, index, ["linux-x86_64"], targets.split())
        for index, releases, targets in _PUBLISHED
        if before_major is None or int(index.removeprefix("rocm").split(".")[0]) < before_major
        for release in releases.split()
    ]
