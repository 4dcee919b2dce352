import pickle
import threading

import pytest
import torch

import opdock
from opdock import _log


class Cards:
    """Two unlike devices."""

    @opdock.hookimpl
    def opdock_detect(self):
        devices = [opdock.Device(index=i, name=f"card {i}", selector=f"ID-{i}") for i in range(2)]
        return opdock.Detection(
            device_type="cuda", devices=devices, priority=500, visibility_variables=["CARDS"]
        )

    @opdock.hookimpl
    def opdock_capabilities(self, device):
        support = ["native", "emulated"][device.index]
        return {"bf16": opdock.Capability(support=support, reason=device.name)}


@pytest.fixture
def cards():
    with opdock.register_backend("cards", Cards()):
        yield opdock.get_accelerator()
        opdock.set_accelerator(None)


def test_a_registered_object_counts_until_it_is_unregistered():
    with opdock.register_backend("Cards", Cards()):
        assert opdock.get_accelerator().name == "cards"
    assert opdock.get_accelerator().name == "cpu"


def test_a_registered_object_can_be_broken():
    with opdock.register_backend("empty", object()):
        assert {b.name: b.state for b in opdock.backends()}["empty"] == "broken"
        assert opdock.get_accelerator().name == "cpu"


def test_the_context_beats_the_process_which_beats_the_variable(cards, monkeypatch):
    monkeypatch.setenv("OPDOCK_ACCELERATOR", "generic")
    assert opdock.get_accelerator().name == "generic"
    opdock.set_accelerator("cpu")
    elsewhere = []
    with opdock.use_accelerator(cards):
        assert opdock.get_accelerator() is cards
        thread = threading.Thread(target=lambda: elsewhere.append(opdock.get_accelerator().name))
        thread.start()
        thread.join()
    assert [*elsewhere, opdock.get_accelerator().name] == ["cpu", "cpu"]


def test_a_bad_name_changes_nothing(cards):
    with pytest.raises(opdock.BackendUnavailableError):
        opdock.set_accelerator("nothing")
    with pytest.raises(TypeError, match="name"):
        opdock.get_accelerator(0)
    assert opdock.get_accelerator() is cards


def test_capabilities_are_for_each_device(cards):
    assert cards.supports("bf16", 0)
    assert not cards.supports("bf16", "cuda:1")
    assert not cards.supports("bf16")
    assert cards.capabilities()["bf16"] == opdock.Capability(support="emulated", reason="card 1")
    assert cards.capabilities(cards.devices[0])["fp8"].support == "absent"
    with pytest.raises(ValueError, match=r"'bfloat16'.*bf16, fp16"):
        cards.supports("bfloat16")


@pytest.mark.parametrize("device", [2, -1, "cpu", "cuda:x", True, 0.5])
def test_a_wrong_device_is_refused(cards, device):
    with pytest.raises((TypeError, ValueError), match="device"):
        cards.capabilities(device)


def test_local_rank_picks_a_device(cards, monkeypatch):
    assert cards.local_device() == 0
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert (cards.local_device(), opdock.get_accelerator("cpu").local_device()) == (1, 0)
    for value in ("2", "first"):
        monkeypatch.setenv("LOCAL_RANK", value)
        with pytest.raises(opdock.OpdockError, match="LOCAL_RANK"):
            cards.local_device()


def test_a_child_can_be_shown_chosen_devices(cards):
    assert cards.visibility_environment([1, 0]) == {"CARDS": "ID-1,ID-0"}
    assert opdock.get_accelerator("cpu").visibility_environment([0]) == {}


def test_accelerators_and_errors_can_be_pickled(cards):
    assert pickle.loads(pickle.dumps(cards)) is cards
    error = opdock.BuildError("it failed.", found="a\nb", fix="c")
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.fix) == (str(error), "c")


def test_auto_is_the_current_accelerator(cards, monkeypatch):
    assert opdock.get_accelerator("auto") is opdock.get_accelerator(" AUTO") is cards
    opdock.set_accelerator("cpu")
    assert opdock.get_accelerator("auto").name == "cpu"
    opdock.set_accelerator("auto")
    for value, chosen in (("generic", "generic"), ("auto", "cards")):
        monkeypatch.setenv("OPDOCK_ACCELERATOR", value)
        assert opdock.get_accelerator("auto").name == chosen


def test_a_plugin_named_auto_keeps_its_name(cards):
    with opdock.register_backend("auto", Cards()), opdock.use_accelerator("cpu"):
        assert opdock.get_accelerator("auto").name == "auto"


@pytest.mark.parametrize("wanted", ["cuda:1", "CUDA:1", "cards:1", torch.device("cuda", 1)])
def test_a_device_goes_by_its_type_and_comes_back(cards, wanted):
    acc = opdock.get_accelerator(wanted)
    assert (acc.name, acc.device) == ("cards", torch.device("cuda", 1))
    assert acc is opdock.get_accelerator("cuda:1") is pickle.loads(pickle.dumps(acc))
    assert cards.device == torch.device("cuda", 0)


def test_a_bare_name_stays_a_backends_though_another_serves_that_type(cards):
    with pytest.raises(opdock.BackendUnavailableError, match=r"cuda cannot|named .cuda."):
        opdock.get_accelerator("cuda")
    assert opdock.get_accelerator(torch.device("cuda")) is cards


@pytest.mark.parametrize("wanted", ["cpu:0", torch.device("cpu"), torch.ones(1, device="cpu")])
def test_the_cpu_is_found_though_a_gpu_is_better(cards, wanted):
    acc = opdock.get_accelerator(wanted)
    assert (acc.name, acc.device) == ("cpu", torch.device("cpu"))


def test_generic_serves_a_device_that_no_plugin_does(monkeypatch):
    monkeypatch.setenv("OPDOCK_DISABLE", "cpu")
    assert opdock.get_accelerator(torch.device("cpu")).name == "generic"


def test_a_device_type_that_is_no_backends_name():
    class Apple:
        @opdock.hookimpl
        def opdock_detect(self):
            return opdock.Detection(device_type="mps", devices=[opdock.Device(index=0, name="M")])

    with opdock.register_backend("apple", Apple()):
        acc = opdock.get_accelerator("mps")
    assert (acc.name, acc.device) == ("apple", torch.device("mps", 0))


def test_a_named_device_is_every_methods_default(cards):
    first, second = (opdock.get_accelerator(f"cuda:{index}") for index in range(2))
    assert (first.supports("bf16"), second.supports("bf16")) == (True, False)
    assert (second.torch_device("cuda").index, second.torch_device(0).index) == (1, 0)


def test_a_device_can_be_set_as_a_name_can(cards, monkeypatch):
    monkeypatch.setenv("OPDOCK_ACCELERATOR", "cuda:1")
    assert opdock.get_accelerator().device.index == 1
    with opdock.use_accelerator(torch.ones(1, device="cpu")):
        assert opdock.get_accelerator().name == "cpu"
    monkeypatch.delenv("OPDOCK_ACCELERATOR")
    opdock.set_accelerator(opdock.get_accelerator("cuda:1"))
    assert opdock.get_accelerator().device.index == 1


@pytest.mark.parametrize(
    "wanted",
    [
        *("gpu", "", "cuda:2", "cuda:-1", "cuda:", "cuda:x", "cuda:0,1", "cpu:1", ":0", "tpu:0"),
        torch.ones(1, device="meta"),
    ],
)
def test_an_unknown_device_lists_the_known_ones(cards, wanted):
    with pytest.raises(opdock.BackendUnavailableError) as raised:
        opdock.get_accelerator(wanted)
    assert repr(wanted if isinstance(wanted, str) else "meta") in raised.value.summary
    assert "devices here are cuda:0, cuda:1, cpu" in raised.value.found
    assert "backends are cards, cpu" in raised.value.found


def test_a_device_whose_backend_cannot_be_used_says_why():
    class Absent:
        @opdock.hookimpl
        def opdock_detect(self):
            return opdock.Unavailable(reason="no driver")

    refusal = pytest.raises(opdock.BackendUnavailableError, match="npu is unavailable: no driver")
    with opdock.register_backend("npu", Absent()), refusal:
        opdock.get_accelerator("npu:0")


def test_strings_need_no_torch_and_the_report_reads_them_too(site):
    site.run("""
        import sys, opdock
        assert [opdock.get_accelerator(each).name for each in ("auto", "sim:1")] == ["cpu", "sim"]
        assert "torch" not in sys.modules
    """)
    for value, chosen in (("auto", "cpu"), ("sim:1", "sim")):
        report = site.report(OPDOCK_ACCELERATOR=value)
        assert (report["accelerator"], report["problems"]) == (chosen, [])


@pytest.mark.parametrize(
    ("wrong", "kind"),
    [("8GiB", TypeError), (True, TypeError), (-1, ValueError), (float("nan"), ValueError)],
)
@pytest.mark.parametrize("name", ["min_memory", "wait"])
def test_pick_device_refuses_what_is_no_amount(cards, name, wrong, kind):
    with pytest.raises(kind, match=f"{name} must be"):
        cards.pick_device(**{name: wrong})


@pytest.mark.parametrize(
    "answer", [None, [opdock.Usage()], [opdock.Usage(utilization=101)] * 2, "idle"]
)
def test_a_plugin_with_no_usable_usage_still_gets_a_device(answer, caplog, monkeypatch):
    class Unread(Cards):
        @opdock.hookimpl
        def opdock_usage(self):
            return answer

    monkeypatch.setattr(_log, "_said", set())
    with opdock.register_backend("unread", Unread()):
        assert opdock.get_accelerator().pick_device() == torch.device("cuda", 0)
        assert opdock.registry.backend("unread").state == "ready"
    assert "cannot see what other programs use" in caplog.text
