"""`linear_cross_entropy`, beside torch's unfused loss in float64."""

import math

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opdock
from opdock import ops
from opdock.ops._builtin import _chunked_loss
from support.devices import seeded

KERNEL = "opdock_linear_cross_entropy"


def arguments(rows=(3, 7), classes=77, dtype=torch.float32, ignored=True):
    generator = seeded(0)
    shapes = (*rows, 24), (classes, 24), (classes,)
    hidden, weight, bias = (torch.randn(s, generator=generator).to(dtype) for s in shapes)
    labels = torch.randint(classes, rows, generator=generator)
    if ignored:
        labels.view(-1)[::3] = -100
    return hidden.requires_grad_(), (weight / 3).requires_grad_(), labels, bias.requires_grad_()


def unfused(hidden, weight, labels, bias=None, softcap=None, **options):
    logits = functional.linear(hidden, weight, bias)
    logits = torch.tanh(logits / softcap) * softcap if softcap else logits
    loss = functional.cross_entropy(logits.reshape(-1, len(weight)), labels.reshape(-1), **options)
    return loss.view(labels.shape) if loss.dim() else loss


def exact(x):
    is_float = x is not None and x.is_floating_point()
    x = x if x is None else x.cpu()
    return x.detach().double().requires_grad_(x.requires_grad) if is_float else x


def with_gradients(function, tensors, **options):
    loss = function(*tensors, **options)
    grad = torch.linspace(0.5, 2, loss.numel(), device=loss.device).view(loss.shape)
    varied = [each for each in tensors if each is not None and each.requires_grad]
    return [loss, *torch.autograd.grad(loss, varied, grad.to(loss.dtype))]


def assert_right(tensors, function=ops.linear_cross_entropy, **options):
    found = with_gradients(function, tensors, **options)
    wanted = with_gradients(unfused, [exact(each) for each in tensors], **options)
    # A gradient is a sum over all the classes, in fp32 or in fp64.
    eps, classes = torch.finfo(tensors[0].dtype).eps, len(tensors[1])
    tolerance = 8 * eps + min(eps, 2**-23) * classes**0.5
    for ours, theirs in zip(found, wanted, strict=True):
        size = float(theirs.detach().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        torch.testing.assert_close(
            ours.cpu().double(), theirs, rtol=0, atol=tolerance * size, equal_nan=True
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "softcap": 3.0}], ids=len)
def test_the_loss_and_its_gradients_are_torchs(launches, dtype, reduction, options):
    assert_right(arguments(dtype=dtype), reduction=reduction, **options)
    assert KERNEL in launches


@pytest.mark.parametrize("classes", [1, 7, 8, 31, 32, 33, 2049, 16390])
def test_every_class_can_be_the_label(launches, classes):
    hidden, weight, _, _ = arguments((4,), classes)
    labels = torch.tensor([0, classes - 1, classes // 2, (classes - 1) // 8 * 8])
    assert_right((hidden, weight, labels, None), label_smoothing=0.1 * (classes > 1))
    assert KERNEL in launches


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_reference_gives_the_same(use_reference, launches, reduction):
    use_reference("linear_cross_entropy")
    assert_right(arguments(), reduction=reduction, label_smoothing=0.1, softcap=4)
    assert not launches


@pytest.mark.parametrize("frozen", [(0,), (1,), (3,), (0, 1)])
def test_only_the_needed_gradients_are_computed(launches, frozen):
    tensors = arguments()
    for place in frozen:
        tensors[place].requires_grad_(False)
    assert_right(tensors)
    assert KERNEL in launches


def test_strided_tensors_and_other_integers_serve(launches):
    hidden, weight, labels, bias = arguments()
    tensors = hidden[:, :-1], weight.t().contiguous().t(), labels[:, 1:], bias.repeat(2)[::2]
    assert_right(tensors, lambda x, w, y, b: ops.linear_cross_entropy(x, w, y.int(), b))
    assert KERNEL in launches


def test_another_ignore_index_may_be_a_class():
    assert_right(arguments(classes=3, ignored=False), ignore_index=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [(4,), (0,)])
def test_a_batch_with_no_counted_label_gives_what_torch_gives(reduction, rows):
    hidden, weight, labels, bias = arguments(rows)
    assert_right((hidden, weight, labels.fill_(-100), bias), reduction=reduction)


def test_a_class_that_the_bias_rules_out_and_large_logits_do_no_harm(launches):
    hidden, weight, labels, bias = arguments()
    bias = bias.detach().index_fill(0, torch.tensor([5]), -math.inf).requires_grad_()
    assert_right((hidden, weight, labels.masked_fill(labels == 5, 6), bias))
    loss = ops.linear_cross_entropy(hidden * 1e4, weight, labels)
    torch.testing.assert_close(loss, unfused(hidden * 1e4, weight, labels))
    assert KERNEL in launches


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_row_that_is_not_finite_shows_in_the_loss(value):
    hidden, weight, labels, _ = arguments((4,), ignored=False)
    hidden.data[2] = value
    losses = ops.linear_cross_entropy(hidden, weight, labels, reduction="none")
    assert losses.isnan().tolist() == [False, False, True, False]


@pytest.mark.parametrize("has_kernel", [True, False])
def test_the_logits_are_never_all_held_nor_computed_twice(monkeypatch, use_reference, has_kernel):
    if not has_kernel:
        use_reference("linear_cross_entropy")
    sizes, multiply = [], _chunked_loss.multiply_into

    def noted(out, a, b, **options):
        sizes.append((out.untyped_storage().nbytes() // 4, a.numel() * b.size(1)))
        multiply(out, a, b, **options)

    monkeypatch.setattr(_chunked_loss, "multiply_into", noted)
    ops.linear_cross_entropy(*arguments((96,), 100)).backward()
    assert max(held for held, _ in sizes) <= 96 * 100 / 2
    assert sum(macs for _, macs in sizes) == 3 * 64 * 100 * 24  # a third of the rows are ignored


def test_a_retained_graph_gives_the_same_gradients_again():
    hidden, weight, labels, _ = arguments()
    loss = 3 * ops.linear_cross_entropy(hidden, weight, labels)
    (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
    kept = first.clone()
    (second,) = torch.autograd.grad(loss, weight)
    assert torch.equal(first, kept)
    torch.testing.assert_close(second, kept)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    tensors = arguments()
    checkpoint(ops.linear_cross_entropy, *tensors, use_reentrant=is_reentrant).backward()
    torch.testing.assert_close(tensors[1].grad, with_gradients(unfused, tensors)[2] * 2)


def test_autocast_multiplies_in_its_dtype(launches):
    tensors = arguments()
    with torch.autocast(tensors[0].device.type, torch.bfloat16):
        found, wanted = (with_gradients(f, tensors) for f in (ops.linear_cross_entropy, unfused))
    assert [each.dtype for each in found] == [torch.float32] * 4
    torch.testing.assert_close(found, wanted, rtol=0.03, atol=0.003)
    assert KERNEL in launches


def test_fp16_gradients_survive_until_a_scaler_lifts_them():
    hidden, weight, labels, _ = arguments((4,), dtype=torch.float16, ignored=False)
    bias = torch.zeros(77, dtype=torch.float16).index_fill(0, torch.tensor([76]), -16)
    tensors = hidden, weight, labels % 76, bias
    (found,) = torch.autograd.grad(2**14 * ops.linear_cross_entropy(*tensors), weight)
    wide = [exact(each) for each in tensors]
    (wanted,) = torch.autograd.grad(2**14 * unfused(*wide), wide[1])
    assert (found[76].cpu() - wanted[76]).norm() < 0.1 * wanted[76].norm()


@pytest.mark.cpu_only
def test_second_derivatives_and_transforms():
    tensors = arguments((3,), 5)

    def curvature(function):
        (grad,) = torch.autograd.grad(function(*tensors, softcap=2), tensors[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), tensors[1])

    torch.testing.assert_close(curvature(ops.linear_cross_entropy), curvature(unfused))
    found, wanted = (torch.func.grad(f)(*tensors) for f in (ops.linear_cross_entropy, unfused))
    torch.testing.assert_close(found, wanted)
    assert_right(arguments(dtype=torch.float64), label_smoothing=0.3)


@pytest.mark.cpu_only
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torch_compile_keeps_the_kernel(launches, reduction):
    compiled = torch.compile(ops.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_right(arguments(), compiled, reduction=reduction)
    assert KERNEL in launches


def test_its_products_are_counted():
    hidden, weight, labels, _ = arguments()
    result = opdock.flops.profile(ops.linear_cross_entropy, (hidden, weight, labels), backward=True)
    assert result.macs + result.backward_macs == 3 * 21 * 77 * 24


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: a["labels"].fill_(77), ValueError, "from 0 to 76.*21 are not, such as 77"),
        (lambda a: a["labels"].fill_(-1), ValueError, "such as -1"),
        (lambda a: a.update(labels=a["labels"][:, 1:]), ValueError, r"shape \(3, 7\)"),
        (lambda a: a.update(labels=a["labels"].float()), TypeError, "class numbers"),
        (lambda a: a.update(labels=[1]), TypeError, "labels must be a tensor"),
        (lambda a: a.update(weight=a["weight"].t()), ValueError, r"\(classes, 24\)"),
        (lambda a: a.update(weight=a["weight"].half()), TypeError, "convert one"),
        (lambda a: a.update(bias=a["bias"][1:]), ValueError, r"bias must have shape \(77,\)"),
        (lambda a: a.update(reduction="max"), ValueError, "'mean', 'sum' or 'none'"),
        (lambda a: a.update(label_smoothing=1.5), ValueError, "from 0 to 1"),
        (lambda a: a.update(softcap=0), ValueError, "above 0"),
        (lambda a: a.update(ignore_index=None), TypeError, "must be an int"),
    ],
)
def test_bad_input_raises_before_any_kernel(launches, change, error, message):
    given = dict(zip(("hidden", "weight", "labels", "bias"), arguments(), strict=True))
    change(given)
    with pytest.raises(error, match=message):
        ops.linear_cross_entropy(**given)
    assert not launches
