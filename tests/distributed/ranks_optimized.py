"""Each of two ranks runs these: an optimized model trains as the unchanged one does."""

from functools import partial

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import opdock
from opdock.nn._optimize import _deferred
from optimize.conftest import _small_models_take_every_path, launches  # noqa: F401
from optimize.models import batch, small


def trained(model, reads_logits):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(2):
        shift = 2 * step + distributed.get_rank()
        output = model(**{name: each.roll(shift, 1) for name, each in batch().items()})
        loss = output.logits.square().mean() if reads_logits else output.loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses, [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]


@pytest.fixture
def check(mesh, launches, monkeypatch):  # noqa: F811
    def check(wrap, is_optimized_first=True, is_fused=True, reads_logits=False):
        if not reads_logits:
            monkeypatch.setattr(
                _deferred._Head, "product", lambda *_: pytest.fail("they were built")
            )
        ours, theirs = (small(tie_word_embeddings=False) for _ in range(2))
        ours = wrap(opdock.optimize(ours)) if is_optimized_first else opdock.optimize(wrap(ours))
        torch.testing.assert_close(*(trained(each, reads_logits) for each in (ours, wrap(theirs))))
        assert {"opdock_rms_norm", "opdock_swiglu"} <= set(launches)
        assert ("opdock_linear_cross_entropy" in launches) == is_fused

    return check


@pytest.fixture
def shard(mesh):
    def shard(model, is_head_apart=False, **options):
        for each in (*model.model.layers, *[model.lm_head] * is_head_apart, model):
            fully_shard(each, mesh=mesh, **options)
        return model

    return shard


@pytest.mark.parametrize("is_optimized_first", [True, False])
def test_ddp(check, is_optimized_first):
    check(DistributedDataParallel, is_optimized_first)


@pytest.mark.parametrize("reads_logits", [True, False])
def test_ddp_that_looks_for_unused_parameters(check, reads_logits):
    check(partial(DistributedDataParallel, find_unused_parameters=True), reads_logits=reads_logits)


@pytest.mark.parametrize("is_optimized_first", [True, False])
@pytest.mark.parametrize("reshards", [True, False])
def test_fsdp2(check, shard, is_optimized_first, reshards):
    check(partial(shard, reshard_after_forward=reshards), is_optimized_first)


def test_fsdp2_with_a_loss_of_the_logits_alone(check, shard):
    check(partial(shard, reshard_after_forward=False), reads_logits=True)


def test_fsdp2_keeps_the_logits_of_a_head_that_is_sharded_apart(check, shard):
    check(partial(shard, is_head_apart=True), is_fused=False)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="the root was never resharded")
def test_logits_of_a_resharded_head_name_the_option(check, shard):
    with pytest.raises(opdock.OpdockError, match='skip="loss"'):
        check(partial(shard, reshard_after_forward=True), reads_logits=True)
