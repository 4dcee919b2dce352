"""In training with labels the logits are deferred, and code that reads them gets right values."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opdock
from opdock.nn._optimize import _deferred
from optimize.models import FAMILIES, assert_same_step, batch, loss_of, pair, small

LOSS = "opdock_linear_cross_entropy"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_training_step_builds_none(monkeypatch, family):
    monkeypatch.setattr(_deferred._Head, "product", lambda *_: pytest.fail("the logits were built"))
    model = opdock.optimize(small(family))
    output = model(**batch())
    assert (output.logits.shape, output.logits.dtype) == ((2, 24, 203), torch.float32)
    output.loss.backward()
    assert model.get_output_embeddings().weight.grad.any()


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def written_in_place(x):
    x[..., 0] = 3
    x /= 2
    return x


READS = {
    "argmax": lambda x: x.argmax(-1),
    "shifted": lambda x: x[..., :-1, :].contiguous().float().view(-1, 203),
    "some classes": lambda x: x[..., :100],
    "indexed": lambda x: x[1, torch.tensor([2, 5])],
    "transposed": lambda x: x.mT,
    "flat": lambda x: x.flatten(),
    "half of soft-capping": lambda x: (x / 3).tanh(),
    "joined": lambda x: torch.cat([x, x]),
    "second argument": lambda x: torch.ones(203) - x,
    "data": lambda x: x.data,
    "list": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.tensor(x.detach().cpu().numpy()),
    "pickled": lambda x: pickle.loads(pickle.dumps(x)).detach(),
    "copied": lambda x: copy.deepcopy(x.detach()),
    "converted": lambda x: x.to(torch.bfloat16).float().round(),
    "custom function": Double.apply,
    "in place": written_in_place,
    "through a view": lambda x: (x[:, :-1].div_(2), x)[1],
    "copied, then written": lambda x: (torch.no_grad()(torch.clone)(x), x.mul_(2))[0],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_gives_right_values_and_gradients(read):
    results = []

    def with_extra_loss(model):
        output = model(**batch())
        if type(output.logits) is torch.Tensor:  # the loss has saved these, so none may be written
            output.logits = output.logits.clone()
        results.append(read(output.logits))
        return output.loss + results[-1].float().square().mean()

    assert_same_step(*pair(small()), with_extra_loss)
    torch.testing.assert_close(*results)


def test_a_first_read_without_gradients_does_not_cut_a_later_one():
    def both(model):
        logits = model(**batch()).logits
        with torch.inference_mode():
            assert "tensor(" in repr(logits)
        return logits.square().mean()

    assert_same_step(*pair(small()), both)


def test_they_can_be_read_after_the_backward_pass():
    ours, theirs = (model(**batch()) for model in pair(small()))
    ours.loss.backward()
    torch.testing.assert_close(ours.logits, theirs.logits)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: torch.optim.SGD([weight], lr=0.1).step(),
        lambda weight: opdock.optim.AdamW([weight]).step(),
        lambda weight: weight.data.add_(0.01),
        lambda weight: weight.data[7].add_(0.01),
        lambda weight: weight.untyped_storage().resize_(0),
    ],
    ids=["torch", "opdock", "through data", "one row", "freed"],
)
def test_a_read_after_the_weights_change_names_the_option(change):
    model = opdock.optimize(small())
    output = model(**batch())
    output.loss.backward()
    change(model.lm_head.weight)
    with pytest.raises(opdock.OpdockError, match='skip="loss"'):
        output.logits.argmax(-1)


def test_a_wish_for_their_gradient_names_the_option(caplog):
    logits = opdock.optimize(small())(**batch()).logits
    with pytest.raises(opdock.OpdockError, match='skip="loss"'):
        logits.retain_grad()
    logits.register_hook(lambda grad: None)
    assert 'skip="loss"' in caplog.text


def test_a_read_computes_them_once_and_a_kept_loss_does_not_keep_them(monkeypatch):
    made, product = [], _deferred._Head.product

    def noted(*arguments):
        result = product(*arguments)
        made.append(weakref.ref(result))
        return result

    monkeypatch.setattr(_deferred._Head, "product", noted)
    output = opdock.optimize(small("gemma2"))(**batch())
    loss = output.loss + output.logits.logsumexp(-1).mean() + output.logits.mean()
    loss.backward()
    del output
    assert [each() for each in made] == [None]


@pytest.mark.parametrize("family", ["granite", "cohere", "roberta"])
def test_scaled_logits_and_a_head_of_several_layers_fuse_too(launches, family):
    options = {"bos_token_id": 1, "eos_token_id": 1, "logits_scaling": 3.0}
    options |= {"is_decoder": True, "attention_probs_dropout_prob": 0.0}
    assert_same_step(*pair(small(family, **options)))
    assert LOSS in launches


def test_they_are_kept_with_that_option_without_labels_and_for_a_hook(launches):
    assert type(opdock.optimize(small(), skip="loss")(**batch()).logits) is torch.Tensor
    model = opdock.optimize(small())
    assert type(model(batch()["input_ids"]).logits) is torch.Tensor
    model.lm_head.register_forward_hook(lambda *_: None)
    assert type(model(**batch()).logits) is torch.Tensor
    assert LOSS not in launches


def test_the_number_of_items_in_an_accumulated_batch_counts(launches):
    assert_same_step(*pair(small()), lambda m: loss_of(m, num_items_in_batch=torch.tensor(500)))
    assert LOSS in launches


def test_all_labels_ignored_gives_what_torch_gives():
    model = opdock.optimize(small())
    loss = loss_of(model, labels=torch.full((2, 24), -100))
    loss.backward()
    assert loss.isnan()
    assert not any(each.grad.any() for each in model.parameters())


def test_a_label_out_of_range_raises():
    with pytest.raises(ValueError, match="labels must be from 0 to 202"):
        loss_of(opdock.optimize(small()), labels=torch.full((2, 24), 203))


class Handwritten(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embedding, self.lm_head, self.loss = nn.Embedding(50, 8), nn.Linear(8, 50), loss

    def forward(self, tokens, targets=None):
        return self.loss(self.lm_head, self.embedding(tokens), targets)


def hooked(head, x, y):
    logits = head(x)
    logits.register_hook(lambda grad: 3 * grad)
    return functional.cross_entropy(logits.view(-1, 50), y.view(-1))


def flat(head, x):
    return head(x).flatten(0, 1)


entropy = functional.cross_entropy
FUSED = {
    "smoothed": lambda h, x, y: entropy(flat(h, x), y.flatten(), label_smoothing=0.1),
    "shifted": lambda h, x, y: entropy(h(x)[:, :-1].reshape(-1, 50), y[:, 1:].reshape(-1)),
    "module": lambda h, x, y: nn.CrossEntropyLoss(reduction="none")(flat(h, x), y.flatten()).max(),
    "scaled": lambda h, x, y: entropy(flat(h, x) / 2, y.flatten()),
    "capped unevenly": lambda h, x, y: entropy(3 * torch.tanh(flat(h, x) / 2), y.flatten()),
    "capped": lambda h, x, y: entropy(2 * torch.tanh(flat(h, x) / 2), y.flatten()),
}
UNFUSED = {
    "weighted": lambda h, x, y: entropy(flat(h, x), y.flatten(), torch.arange(50.0)),
    "soft labels": lambda h, x, y: entropy(flat(h, x), torch.full((12, 50), 0.02)),
    "classes second": lambda h, x, y: entropy(h(x).mT, y),
    "view written": lambda h, x, y: entropy(((z := flat(h, x))[:3].div_(4), z)[1], y.flatten()),
    "base written": lambda h, x, y: entropy(
        ((z := flat(h, x)).view(12, 50), z.mul_(3))[0], y.flatten()
    ),
    "detached": lambda h, x, y: (
        x.sum() + entropy(torch.no_grad()(torch.clone)(flat(h, x)), y.flatten())
    ),
    "hooked": hooked,
    "head checkpointed": lambda h, x, y: entropy(
        checkpoint(flat, h, x, use_reentrant=False), y.flatten()
    ),
}


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_a_models_own_loss_is_fused_only_where_that_means_the_same(launches, name):
    tokens = torch.arange(12).view(2, 6)
    model = Handwritten((FUSED | UNFUSED)[name])
    assert_same_step(*pair(model), lambda model: model(tokens, tokens * 4))
    assert (LOSS in launches) == (name in FUSED)
