"""The order of an offloaded step's copies: each wait is needed, and together they are enough."""

import inspect
import re

import pytest
import torch

import opdock
from opdock.ops._multi_tensor._sorting import MixedWork
from opdock.optim import _offload, _offload_streams
from support.devices import GPUS
from support.training import adamw, parameters, randn

SOURCE = inspect.getsource(_offload_streams)
WAITS = re.findall(r"^ +(\S+\.(?:wait_stream|wait_event|synchronize)\(.*)$", SOURCE, re.MULTILINE)


def train_beside_the_cpu(device, dtype, size=64):
    """Eight buckets, from a stream of the program's own, with no wait but the optimizer's."""
    accelerator = opdock.get_accelerator(device)
    params = parameters([(size,)] * 8, dtype, device)
    twins = [torch.nn.Parameter(param.detach().cpu().float()) for param in params]
    offloaded, ordinary = adamw(params, offload=True), adamw(twins)
    grads = [randn(size, dtype, seed) for seed in range(8)]
    on_device, seen, wanted = [grad.to(device) for grad in grads], [], []
    with accelerator.use_stream(accelerator.stream()):
        for scale in (1, -2, 4):
            if device == "cuda":
                torch.cuda._sleep(100_000_000)  # a copy that did not wait would overtake these
            for param, grad in zip(params, on_device, strict=True):
                param.grad = grad * scale
            offloaded.step()
            seen.append(torch.stack(params[::-1]).detach())
            for param in params:
                param.grad.fill_(torch.nan)
    accelerator.synchronize()
    for scale in (1, -2, 4):
        for twin, grad in zip(twins, grads, strict=True):
            twin.grad = grad.float() * scale
        ordinary.step()
        wanted.append(torch.stack(twins[::-1]).detach().to(dtype))
    assert torch.equal(torch.stack(seen).cpu(), torch.stack(wanted))


def interrupt_a_step(monkeypatch):
    """At its second bucket, while the third comes down and the first goes up."""
    params = parameters([(64,)] * 4, torch.bfloat16, "sim")
    optimizer, run = adamw(params, offload=True), MixedWork.run

    def interrupted(work, *arguments):
        if optimizer.state.get(params[0], {}).get("step"):
            raise KeyboardInterrupt
        run(work, *arguments)

    for param in params:
        param.grad = torch.ones_like(param)
    with monkeypatch.context() as patch:
        patch.setattr(MixedWork, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [2, 1, 1, 1]


@pytest.fixture(autouse=True)
def _a_bucket_for_each_parameter(monkeypatch):
    monkeypatch.setattr(_offload, "_BUCKET_BYTES", 1)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_copies_are_in_order(device, dtype):
    train_beside_the_cpu(device, dtype, 64 if device == "sim" else 4 << 20)


@pytest.mark.sim
def test_an_interrupted_step_leaves_no_copy_running(monkeypatch):
    interrupt_a_step(monkeypatch)


@pytest.mark.sim
@pytest.mark.parametrize("wait", WAITS)
def test_the_simulator_notices_if_any_wait_is_taken_out(wait, monkeypatch):
    assert len(WAITS) == 5
    mutant = {}
    exec(SOURCE.replace(wait, "pass"), mutant)
    monkeypatch.setattr(_offload, "Streams", mutant["Streams"])

    def run_the_tests_above():
        train_beside_the_cpu("sim", torch.bfloat16)
        interrupt_a_step(monkeypatch)

    with pytest.raises(RuntimeError, match="a wait is missing"):
        run_the_tests_above()
    torch.sim.synchronize()


@pytest.mark.sim
def test_the_next_bucket_comes_down_and_the_last_goes_up_while_the_host_steps(monkeypatch):
    import opdock_sim  # a machine with a real GPU may lack it

    params = parameters([(64,)] * 5, device="sim")
    optimizer, step, seen = adamw(params, offload=True), _offload_streams.Streams.step, []

    def watched(streams, buckets, update):
        def note_and_update(index):
            # On sim, the target of a copy is NaN from its start until the host has waited for it.
            coming = [i for i in range(index, 5)[:2] if buckets[i][0].host_grad.isnan().all()]
            gone = [i for i in range(5) if params[i]._version > versions[i]]
            seen.append((coming, gone))
            update(index)

        versions = [param._version for param in params]
        step(streams, buckets, note_and_update)

    monkeypatch.setattr(_offload_streams.Streams, "step", watched)
    for param in params:
        param.grad = torch.ones_like(param)
    with opdock_sim.count_waits() as waits:
        optimizer.step()
    assert seen == [([i + 1] if i < 4 else [], list(range(i))) for i in range(5)]
    pipeline = [each for each in waits if "synchronize" in each]
    assert pipeline == ["Event.synchronize"] * 5 + ["Stream.synchronize"] * 2
