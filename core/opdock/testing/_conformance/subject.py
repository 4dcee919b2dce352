"""The backend under test, as each check sees it."""

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opdock import registry
from opdock.accelerator import Accelerator
from opdock.build._inputs import with_core_headers
from opdock.errors import OpdockError
from opdock.hookspecs import Device, Hooks, Sources, Unavailable
from opdock.registry._output import summarize_output
from opdock.registry._plugin import UPGRADE

if TYPE_CHECKING:
    import torch

NOT_IMPLEMENTED = "not implemented"
_SAMPLE_ARGUMENTS: dict[str, Any] = {"started": [], "requested": None, "name": "no-such-library"}
_SAMPLE_ARGUMENTS |= {"language": "c++", "standard": "c++17", "flags": [], "host": ["c++"]}


class Skip(Exception):
    """The check cannot be made here. The message says why."""


def require(condition: object, summary: str, *, found: str = "", fix: str) -> None:
    if not condition:
        raise OpdockError(summary, found=found, fix=fix)


class Subject:
    def __init__(self, name: str, use_device: bool) -> None:
        # Kept, since a fault in one hook marks the backend broken and other checks must go on.
        self.backend = registry.backend(name)
        self.name, self.use_device = self.backend.name, use_device
        self.devices: Sequence[Device] = ()
        if self.backend.detection:
            self.devices = self.backend.detection.devices

    @property
    def is_too_new(self) -> bool:
        return self.backend.state == "unavailable" and self.backend.fix == UPGRADE

    def need_plugin(self) -> None:
        if self.name == "generic":
            raise Skip("generic is built in, and has no plugin")
        if self.is_too_new:
            raise Skip("it needs a newer opdock")

    def need_import(self) -> None:
        """For checks of what the plugin does to a user's process."""
        self.need_plugin()
        if self.backend.state == "broken":
            raise Skip("no program imports a broken plugin")

    def accelerator(self) -> Accelerator:
        if not self.use_device:
            raise Skip("it needs a device")
        if not self.devices:
            raise Skip(f"the backend is {self.backend.state}")
        return Accelerator(self.backend)

    def torch_devices(self) -> dict["torch.device", Device]:
        accelerator = self.accelerator()
        by_place: dict[torch.device, Device] = {}
        for device in self.devices:  # torch has one CPU, however many a plugin lists
            by_place.setdefault(accelerator.torch_device(device), device)
        return by_place

    def ask(self, hook: str, /, *, isolated: bool = True, **arguments: Any) -> Any:
        self.need_plugin()
        try:
            return registry.ask(self.name, hook, isolated=isolated, **arguments)
        except registry.HookError as error:
            if self.backend.state == "broken" and error.found == self.backend.reason:
                raise Skip("the fault that makes the backend broken") from None
            raise OpdockError(
                f"{hook} is faulty.",
                found=f"{error.found}\n{summarize_output(error.output)}".strip(),
                fix=f"make it follow opdock.hookspecs.Hooks.{hook}",
            ) from None

    @functools.cached_property
    def sources(self) -> dict[str, Sources]:
        """The kernels that are built, by op."""
        kernels = (
            self.backend.kernels if self.devices else self._ask_or_none("opdock_kernels") or {}
        )
        return {op: each for op, each in kernels.items() if isinstance(each, Sources)}

    @functools.cached_property
    def targets(self) -> list[str]:
        """The devices' targets; with no device, the first that it builds for by default."""
        if self.devices:
            return list(dict.fromkeys(device.arch for device in self.devices))
        default = self._ask_or_none("opdock_targets", requested=None, present=[])
        return [] if isinstance(default, Unavailable) else list(default or ())[:1]

    def _ask_or_none(self, hook: str, **arguments: Any) -> Any:
        try:
            return self.ask(hook, **arguments)
        except OpdockError:
            return None  # that hook's own check says why

    def arguments_for(self, hook: str) -> dict[str, Any] | None:
        """Sample arguments for a hook, by their names; None if one of them has no value here."""
        wanted = [name for name in getattr(Hooks, hook).__annotations__ if name != "return"]
        known = dict(_SAMPLE_ARGUMENTS)
        known["present"] = self.targets if self.devices else []
        if self.devices:
            known |= {"device": self.devices[0], "devices": self.devices}
        if "target" in wanted and self.targets:
            known["target"] = self.targets[0]
        for sources in self.sources.values() if "sources" in wanted else ():
            if all(map(os.path.isfile, sources.files)):
                known.setdefault("sources", with_core_headers(sources))
        return {name: known[name] for name in wanted} if known.keys() >= set(wanted) else None
