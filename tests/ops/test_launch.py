"""A user's launches, on the CPU and on GPUs: the manual's row op, pointers' types, and shapes."""

import pytest
import torch
from torch.nn import functional

import opdock
from opdock.ops._launch import Launcher
from support.devices import DEVICES, GPUS
from support.manual import code_blocks
from support.training import DTYPES, randn


def manuals(language, word):
    return next(each for each in code_blocks("writing-an-op", language) if word in each)


@pytest.fixture(scope="module")
def cross_entropy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "cross_entropy.cpp").write_text(manuals("cpp", "OPDOCK_ROWS"))
    names = {"__file__": str(folder / "example.py")}
    exec(manuals("python", "backward=backward"), names)
    return names["cross_entropy"]


def test_the_manuals_row_op_is_short():
    code = manuals("cpp", "OPDOCK_ROWS") + manuals("python", "backward=backward")
    assert len(code.splitlines()) < 80


@pytest.fixture
def ran(monkeypatch):
    """The names of the row kernels that are launched."""
    names, rows = [], Launcher.rows
    monkeypatch.setattr(Launcher, "rows", lambda *a, **k: names.append(a[1]) or rows(*a, **k))
    return names


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (5, 33), (3, 2051), (2, 17000), (0, 4)])
def test_the_manuals_row_op_matches_torch(cross_entropy, ran, device, dtype, shape):
    logits = (4 * randn(shape, dtype)).to(device).requires_grad_()
    labels, grad = (torch.arange(shape[0]) * 997 % shape[1]).to(device), randn(shape[0]).to(device)
    losses, _ = cross_entropy(logits, labels)
    losses.backward(grad)
    assert ran == ["cross_entropy", "cross_entropy_backward"]
    exact = logits.detach().cpu().double().requires_grad_()
    wanted = functional.cross_entropy(exact, labels.cpu(), reduction="none")
    wanted.backward(grad.cpu().double())
    torch.testing.assert_close(losses.cpu(), wanted.float())
    torch.testing.assert_close(logits.grad.cpu(), exact.grad.to(dtype))


@pytest.mark.cpu_only
def test_the_manuals_row_op_compiles_for_any_batch(cross_entropy, ran):
    loss = torch.compile(lambda *given: cross_entropy(*given)[0].sum(), backend="aot_eager")
    for rows in (4, 5, 6):
        logits, labels = randn((rows, 9)).requires_grad_(), torch.arange(rows)
        wanted = functional.cross_entropy(logits, labels, reduction="sum")
        found = loss(logits, labels)
        torch.testing.assert_close(*((y, torch.autograd.grad(y, logits)) for y in (found, wanted)))
    assert ran == ["cross_entropy", "cross_entropy_backward"] * 3


SOURCE = """
#include <opdock/kernel.h>
#include <opdock/rows.h>
using namespace opdock;

template <class T> struct Copy { const T* x; float* out; };
template <class T> OPDOCK_INLINE void mark(const Copy<T>& a, i64 i) { a.out[i] = 1; }
using OfFloats = Copy<float>;
using OfBits = Copy<u16>;
using Untyped = Copy<void>;
OPDOCK_FOR_EACH(floats, OfFloats, mark<float>)
OPDOCK_FOR_EACH(bits, OfBits, mark<u16>)
OPDOCK_FOR_EACH(untyped, Untyped, mark<void>)

struct Ones {
  Matrix out;
  OPDOCK_INLINE void operator()(const Row& row) const {
    row.each([&](At at) { at.store(out[row.index], filled(1)); });
  }
};
OPDOCK_ROWS(ones, Ones)
"""
BY_HAND = """
#include <opdock/kernel.h>
using namespace opdock;
struct Where { const i64* first; float* out; };

#ifdef __CUDACC__
OPDOCK_KERNEL where(const Launch<Where> launch) {
  extern __shared__ float tile[];
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  tile[thread] = *launch.arguments.first + block * threads + thread;
  __syncthreads();
  launch.arguments.out[block * threads + thread] = tile[threads - 1 - thread];
}
#else
OPDOCK_EXPORT void where(const Threads*, const Launch<Where>* launch) {
  launch->arguments.out[0] = *launch->arguments.first;
}
#endif
"""


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    """Gives the `launch` of an op with this source."""
    folder, ops = tmp_path_factory.mktemp("launch"), {}

    def get(source, device):
        if source not in ops:
            file = folder / f"kernel{len(ops)}.cpp"
            file.write_text(source)
            ops[source] = opdock.Op(
                f"tests::{file.stem}(Tensor x) -> Tensor",
                reference=lambda x: pytest.fail("the reference ran"),
                native=lambda launch, x: get.launches.append(launch) or x.clone(),
                sources=dict.fromkeys(["cpu", "cuda"], opdock.Sources(files=[file])),
            )
        ops[source](torch.ones(1, device=device))
        return get.launches.pop()

    get.launches = []
    return get


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kernel", "takes"),
    [
        ("floats", [torch.float32]),
        ("bits", [torch.bfloat16, torch.float16, torch.int16]),
        ("untyped", [*DTYPES, torch.int16, torch.int32, torch.int64]),
    ],
)
def test_a_pointer_takes_the_dtypes_of_its_type(launcher, device, kernel, takes):
    launch = launcher(SOURCE, device)
    for dtype in (*DTYPES, torch.int16, torch.int32, torch.int64):
        x, out = torch.zeros(3, dtype=dtype, device=device), torch.zeros(3, device=device)
        if dtype in takes:
            launch(kernel, x, out, size=3)
        else:
            with pytest.raises(TypeError, match=f"argument 0 of {kernel} must be a"):
                launch(kernel, x, out, size=3)
        assert out.tolist() == [dtype in takes] * 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_hand_written_entry_point_is_checked_too(launcher, device):
    out = torch.zeros(256, device=device)
    with pytest.raises(TypeError, match="argument 0 of where must be an int64 tensor"):
        launcher(BY_HAND, device)("where", out, out, size=1)


@pytest.mark.parametrize("device", DEVICES)
def test_each_kind_of_kernel_needs_its_own_call(launcher, device):
    launch, out = launcher(SOURCE, device), torch.zeros(2, 3, device=device)
    with pytest.raises(TypeError, match=r"call launch\.rows"):
        launch("ones", out, size=6)
    with pytest.raises(TypeError, match="not made by OPDOCK_ROWS"):
        launch.rows("floats", out, out, like=out)
    with pytest.raises(ValueError, match="contiguous"):  # a copy would take the results
        launch.rows("ones", out.t(), like=out.t())
    assert not out.any()
    launch.rows("ones", out, like=out)
    assert out.all()


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize(("blocks", "threads"), [(3, 40), ((2, 3), (8, 5)), ((2, 1, 3), (4, 2, 5))])
def test_a_launch_has_three_dimensions_and_shared_memory(launcher, device, blocks, threads):
    count = int(torch.tensor(blocks).prod())
    first, out = torch.tensor([7], device=device), torch.zeros(count, 40, device=device)
    shape = {"blocks": blocks, "threads": threads, "shared_bytes": 160}
    launcher(BY_HAND, device)("where", first, out, size=out.numel(), **shape)
    assert out.tolist() == (7 + torch.arange(count * 40).view(count, 40).flip(1)).tolist()


@pytest.mark.parametrize(
    "shape",
    [
        {"threads": 0},
        {"threads": (32, 32, 2)},
        {"threads": (1, 1, 1, 1)},
        {"blocks": (1, 65536)},
        {"blocks": 2.0},
        {"shared_bytes": -1},
        {"shared_bytes": 1 << 20},
    ],
    ids=str,
)
def test_a_shape_that_some_gpu_would_refuse_is_refused_everywhere(launcher, shape):
    x = torch.zeros(1, device="cpu")
    with pytest.raises(ValueError, match=next(iter(shape))):
        launcher(SOURCE, "cpu")("floats", x, x, size=1, **shape)


def test_column_sums_without_their_parts_are_refused_before_they_are_overrun():
    x = torch.ones(64, 7)
    launch = opdock.ops.load("bias_gelu", x.device).kernel.args[0]
    _, (sums,) = launch.column_sums(x, 1)
    with pytest.raises(ValueError, match="as parts=; it has none"):
        launch.rows("opdock_bias_gelu_backward", x, sums, like=x)
    assert opdock.ops.rms_norm(sums.fill_(2)).allclose(torch.ones(7))  # others may read them


@pytest.mark.cpu_only
def test_a_misspelt_kernel_is_shown_the_names_that_exist():
    launch = opdock.ops.load("swiglu").kernel.args[0]
    with pytest.raises(opdock.BuildError, match="export swigloo; it has opdock_swiglu, "):
        launch.rows("swigloo", x := torch.ones(2, 8), like=x)
