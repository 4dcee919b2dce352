from pathlib import Path

import torch

import opdock


def reference(x, y, alpha):
    return alpha * x + y


def native(launch, x, y, alpha):
    if x.shape != y.shape:
        return NotImplemented  # the reference broadcasts, or raises
    out = torch.empty_like(x)
    launch("old_axpy_kernel", x, y, out, alpha, size=out.numel())
    return out


def examples(device):
    for size in (7, 1 << 22):
        yield torch.randn(size, device=device), torch.randn(size, device=device), 0.5


kernel = opdock.Sources(files=[Path(__file__).resolve().with_name("kernel.cpp")])
op = opdock.Op(
    "old_axpy::old_axpy(Tensor x, Tensor y, float alpha=1.0) -> Tensor",
    reference=reference,
    native=native,
    sources={"cpu": kernel, "cuda": kernel, "rocm": kernel},
    examples=examples,
)
