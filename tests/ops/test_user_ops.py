"""`opdock.Op`, with a kernel whose results differ from its reference's, to show which ran."""

import pickle

import pytest
import torch

import opdock
from support.training import randn

SOURCE = """
#include <opdock/kernel.h>
using opdock::i64;
struct Arguments { const float* x; float* out; double factor; i64 shift; const float* absent; };
OPDOCK_INLINE void element(const Arguments& a, i64 i) {
  a.out[i] = a.absent ? 0 : float(a.factor) * a.x[i] + a.shift;
}
OPDOCK_FOR_EACH(scale, Arguments, element)
"""
MARK = 1000  # what the kernel adds, and the reference does not


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    source = tmp_path_factory.mktemp("op") / "scale.cpp"
    source.write_text(SOURCE)
    return {"cpu": opdock.Sources(files=[source])}


def native(launch, x, factor, sizes):
    if factor == 13:
        return NotImplemented
    out = torch.empty_like(x)
    launch("scale", x, out, factor, MARK, None, size=x.numel())
    return out


@pytest.fixture(scope="module")
def scale(sources):
    return opdock.Op(
        "tests::scale(Tensor x, float factor=2.0, *, int[] sizes=[1, 2]) -> Tensor",
        reference=lambda x, factor, sizes: factor * x,
        native=native,
        sources=sources,
    )


@pytest.mark.parametrize(
    "x",
    [randn(()), randn(0), randn(100_003), randn((6, 8)).t(), randn(9)[::2], randn(5)._neg_view()],
    ids=["0-d", "empty", "long", "transposed", "strided", "negated"],
)
def test_the_kernel_gets_any_layout_and_the_schemas_types_and_defaults(scale, x):
    torch.testing.assert_close(scale(x), 2 * x + MARK)
    loaded = opdock.get_accelerator("cpu").load_op("tests::scale")
    torch.testing.assert_close(loaded(x, factor=3), 3 * x + MARK)


def test_an_op_is_pickled_by_its_name(scale):
    assert pickle.loads(pickle.dumps({"op": scale}))["op"] is scale


def test_unpickling_imports_the_module_that_declares_it_through_a_helper(site):
    helper = "import opdock\ndef declare(s): return opdock.Op(s, reference=abs, sources={})"
    (site.folder / "helper.py").write_text(helper)
    (site.folder / "mine.py").write_text(
        "import helper\nop = helper.declare('my::f(Tensor x) -> Tensor')"
    )
    site.run("""
        import pickle, sys, mine
        from opdock.ops._definition import defined
        saved = pickle.dumps(mine.op)
        del defined["my::f"], sys.modules["mine"]
        assert pickle.loads(saved) is sys.modules["mine"].op
    """)


def test_the_reference_takes_what_the_kernel_does_not(scale):
    x = randn(5)
    assert torch.equal(scale(x.double()), 2 * x.double())
    assert torch.equal(scale(x, 13.0), 13 * x)
    assert torch.equal(opdock.get_accelerator("generic").load_op("tests::scale")(x), 2 * x)
    assert scale(x.to("meta")).shape == x.shape


def test_wrappers_that_know_nothing_of_the_op_get_the_reference(scale):
    from torch.testing._internal.two_tensor import TwoTensor

    class OnlyAten(TwoTensor):  # as DTensor, which has no rule for a user's op
        @classmethod
        def __torch_dispatch__(cls, function, *rest, **options):
            assert function.namespace == "aten"
            return TwoTensor.__torch_dispatch__(function, *rest, **options)

    x = randn((2, 3))
    assert torch.equal(scale(OnlyAten(x, -x), factor=3).b, -3 * x)
    assert torch.equal(torch.func.vmap(scale)(x), 2 * x)
    assert torch.equal(torch.func.grad(lambda x: scale(x).sum())(x), torch.full_like(x, 2))
    with pytest.raises(RuntimeError, match="factr"):
        torch.func.vmap(scale)(x, factr=3)


@pytest.mark.parametrize("compiled", [False, True])
def test_it_has_the_references_gradient_and_compiles_whole(scale, compiled):
    def loss(x):
        return scale(x * x, 3.0).sum() + scale(x).sum()

    x = randn(5).requires_grad_()
    result = (torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss)(x)
    assert result > 9 * MARK
    torch.testing.assert_close(torch.autograd.grad(result, x)[0], 6 * x + 2)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # opcheck's own access
def test_it_passes_opcheck(scale):
    results = torch.library.opcheck(
        torch.ops.tests.scale.default, (randn((3, 4)).t().requires_grad_(),)
    )
    assert set(results.values()) == {"SUCCESS"}


def test_lists_options_and_whole_number_results_are_differentiated(sources):
    op = opdock.Op(
        "tests::many(Tensor[] xs, Tensor? bias, int[] dims) -> (Tensor, Tensor)",
        reference=lambda xs, bias, dims: ((xs[0] * xs[1]).sum(dims), xs[0].argmax()),
        native=lambda *arguments: NotImplemented,
        sources=sources,
    )
    xs = [randn((2, 3), torch.float64, seed).requires_grad_() for seed in (0, 1)]
    assert torch.autograd.gradcheck(lambda *xs: op(list(xs), None, [0, 1])[0], xs)


def copy_into(out, x):
    out.copy_(x)


def test_an_op_may_write_in_place_and_be_declared_again(sources):
    for factor in (2.0, 3.0):
        op = opdock.Op(
            "tests::fill(Tensor(a!) out, Tensor x) -> ()",
            reference=copy_into,
            native=lambda launch, out, x, f=factor: launch(
                "scale", x, out, f, MARK, None, size=len(x)
            ),
            sources=sources,
        )
        out, x = torch.zeros(4), torch.ones(4)
        op(out, x)
        assert (out.tolist(), out._version > 0) == ([factor + MARK] * 4, True)
    for strided_or_overlapping in (torch.zeros(8)[::2], x):
        op(strided_or_overlapping, x)
        assert strided_or_overlapping.tolist() == [1] * 4
    weight = torch.zeros(4, requires_grad=True)
    with pytest.raises(ValueError, match="has no gradient"):
        op(weight * 2, x)
    with torch.no_grad():
        op(weight, x)
    assert weight.tolist() == [3 + MARK] * 4


def load(tmp_path, text, native):
    (tmp_path / "kernel.cpp").write_text(text)
    sources = {"cpu": opdock.Sources(files=[tmp_path / "kernel.cpp"])}
    op = opdock.Op("tests::own(Tensor x) -> Tensor", reference=abs, native=native, sources=sources)
    return opdock.ops.load(op.name)


@pytest.mark.parametrize("narrow", ["float factor; i64 shift", "double factor; int shift, more"])
def test_a_member_that_would_be_misread_does_not_compile(tmp_path, narrow):
    loaded = load(tmp_path, SOURCE.replace("double factor; i64 shift", narrow), native)
    assert "each argument must be a pointer, a double or an opdock::i64" in loaded.reason


def test_a_kernel_may_be_written_without_the_macro(tmp_path):
    text = """
    #include <opdock/kernel.h>
    struct Arguments { const float* x; float* out; opdock::i64 picks[2]; };
    OPDOCK_EXPORT void pick(const opdock::Threads*, const opdock::Launch<Arguments>* launch) {
      const Arguments& a = launch->arguments;
      *a.out = a.x[a.picks[0]] + a.x[a.picks[1]] + launch->size;
    }
    """

    def pick(launch, x):
        launch("pick", x, out := torch.empty(()), 1, 3, size=100)
        return out

    assert load(tmp_path, text, pick)(torch.arange(5.0)).item() == 104


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("scale", "text"), {}, "argument 0 of scale must be a tensor"),
        (("scale", 2**64), {}, "64-bit int"),
        (("scale", torch.ones(4)[::2]), {}, "plain, contiguous"),
        (("scale", torch.ones(4, device="meta")), {}, "is on meta"),
        (("scale",), {"size": -1}, "size from 0"),
        (("scale",), {"blocks": 1.5}, "blocks from 1"),
        (("scael",), {}, "scael"),
        (("scale", torch.ones(1)), {}, "scale takes 5 arguments, not 1"),
        (("scale", None, None, 2, 0, None), {}, "argument 2 of scale must be a float.* not an int"),
        (("scale", 1, None, 2.0, 0, None), {}, "argument 0 of scale must be a tensor"),
    ],
)
def test_a_wrong_launch_never_reaches_a_kernel(sources, arguments, options, message):
    op = opdock.Op(
        "tests::wrong(Tensor x) -> Tensor",
        reference=torch.clone,
        native=lambda launch, x: launch(*arguments, **{"size": 1, **options}),
        sources=sources,
    )
    with pytest.raises((TypeError, ValueError, opdock.OpdockError), match=message):
        op(torch.ones(1))


@pytest.mark.parametrize(
    ("schema", "files", "message"),
    [
        ("plain(Tensor x) -> Tensor", [__file__], "needs a namespace"),
        ("a::b(Tensor x", [__file__], "is not a schema like"),
        ("a::b(Tensor(a!) x) -> Tensor(a!)", [__file__], "may not alias"),
        ("a::b(*, Tensor? x) -> Tensor", [__file__], "may not come after"),
        ("a::b(Tensor x) -> Tensor", ["kernel.cpp"], "must be absolute"),
        ("a::b(Tensor x) -> Tensor", __file__, "files must be Sequence"),
    ],
)
def test_a_wrong_declaration_is_explained(schema, files, message):
    with pytest.raises(ValueError, match=message):
        opdock.Op(schema, reference=abs, native=abs, sources={"cpu": opdock.Sources(files=files)})


def test_an_artifact_pruned_between_finding_and_loading_is_built_again(
    sources, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path))
    obtain, origins = opdock.build.Request.obtain, []

    def obtain_and_lose_once(request, *options):
        artifact = obtain(request, *options)
        origins.append(artifact.origin)
        if len(origins) == 1:
            artifact.path.unlink()
        return artifact

    monkeypatch.setattr(opdock.build.Request, "obtain", obtain_and_lose_once)
    op = opdock.Op("tests::pruned(Tensor x) -> Tensor", reference=abs, native=abs, sources=sources)
    assert (opdock.ops.load(op.name).native, origins) == (True, ["built", "built"])


def test_an_op_with_no_kernel_says_once_that_native_is_required(monkeypatch):
    monkeypatch.setenv("OPDOCK_REQUIRE_NATIVE", "1")
    op = opdock.Op("tests::bare(Tensor x) -> Tensor", reference=abs, sources={})
    with pytest.raises(opdock.BuildError, match="has no kernel for it") as raised:
        op(randn(3))
    assert str(raised.value).count("OPDOCK_REQUIRE_NATIVE is set") == 1
