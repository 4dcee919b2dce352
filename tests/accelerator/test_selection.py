import pickle
import threading

import pytest

import opdock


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
