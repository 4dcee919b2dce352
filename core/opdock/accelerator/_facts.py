"""The part of an accelerator that its probe answered. Nothing here imports torch."""

from __future__ import annotations

import functools
import operator
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from opdock import _settings, registry
from opdock._text import listing
from opdock.errors import OpdockError
from opdock.hookspecs import Capability, Device

if TYPE_CHECKING:
    import torch

DeviceLike: TypeAlias = "int | str | Device | torch.device"
_WORST_FIRST = ("absent", "emulated", "native")


class Facts:
    def __init__(self, backend: registry.Backend, named: int | None = None) -> None:
        if backend.detection is None:
            raise backend.error()
        self.backend = backend
        self._detection = backend.detection
        self._named = named  # the index of the device that it was asked for by, if any
        # What `get_accelerator` makes it from again.
        self._address = backend.name if named is None else f"{backend.name}:{named}"

    def __repr__(self) -> str:
        return f"<Accelerator {self._address}: {listing(each.name for each in self.devices)}>"

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def device_type(self) -> str:
        """torch's name for these devices. ROCm's is "cuda"."""
        if "torch" in sys.modules:  # where the name is about to be used
            registry.import_torch_module(self.backend)
        return self._detection.device_type

    @property
    def devices(self) -> Sequence[Device]:
        return self._detection.devices

    def device_count(self) -> int:
        return len(self.devices)

    def capabilities(self, device: DeviceLike | None = None) -> dict[str, Capability]:
        """What one device can do; with none given or named, the weakest answer of all devices."""
        each, device = self.backend.capabilities, self._named if device is None else device
        tables = each if device is None else [each[self._index(device)]]
        unclaimed = Capability(support="absent", reason="not every device claims it")
        return {
            name: min(
                (table.get(name, unclaimed) for table in tables),
                key=lambda capability: _WORST_FIRST.index(capability.support),
            )
            for name in dict.fromkeys(name for table in each for name in table)
        }

    def supports(self, capability: str, device: DeviceLike | None = None) -> bool:
        """Say whether this is native on a device; with none given or named, on all of them."""
        known = self.capabilities(device)
        if capability not in known:
            raise ValueError(f"unknown capability {capability!r}; choose from {listing(known)}")
        return known[capability].support == "native"

    @functools.cached_property
    def libraries(self) -> Mapping[str, str]:
        """Versions of the vendor's libraries, by name. The first use asks a probe."""
        try:
            return registry.ask(self.name, "opdock_libraries") or {}
        except registry.HookError:  # it is logged, and must not cost the program
            return {}

    @property
    def visibility_variables(self) -> Sequence[str]:
        """The environment variables that hide devices from a process."""
        return self._detection.visibility_variables

    def visibility_environment(self, devices: Iterable[DeviceLike]) -> dict[str, str]:
        """The variables to add to a child's environment so that it sees only these devices."""
        chosen = [self.devices[self._index(device)] for device in devices]
        mask = ",".join(device.selector or str(device.index) for device in chosen)
        return dict.fromkeys(self.visibility_variables[:1], mask)

    def local_device(self) -> int:
        """The index of the device that belongs to this process's `LOCAL_RANK`, else 0."""
        rank = _settings.local_rank()
        masks = [v for i, v in enumerate(self.visibility_variables) if i == 0 or "VISIBLE" in v]
        masked = any(variable in os.environ for variable in masks)
        # Ranks share the CPU, and some launchers show each rank only its own device.
        if rank is None or (len(self.devices) == 1 and (masked or self.device_type == "cpu")):
            return 0
        if rank >= len(self.devices):
            raise OpdockError(
                f"LOCAL_RANK is {rank}, which has no device.",
                found=f"{len(self.devices)} {self.name} device(s)",
                fix="start no more processes on this node than it has devices",
            )
        return rank

    def _resolve(self, device: DeviceLike | None) -> int:
        if device is not None:
            return self._index(device)
        return self.current_device() if self._named is None else self._named

    def _index(self, device: DeviceLike) -> int:
        if isinstance(device, Device):
            index = device.index
        elif hasattr(device, "__index__") and not isinstance(device, bool):
            index = operator.index(device)
        elif isinstance(device, str) or type(device).__name__ == "device":
            device_type, colon, number = str(device).partition(":")
            if device_type != self.device_type or (colon and not number.isdecimal()):
                raise ValueError(
                    f"{device!r} is not one of {self.name}'s {self.device_type} devices"
                )
            index = int(number) if colon else self._resolve(None)
        else:
            raise TypeError(f"device must be an index, a string or a device, not {device!r}")
        if not 0 <= index < len(self.devices):
            last = len(self.devices) - 1
            raise ValueError(f"{self.name} has no device {index}; its indices are 0 to {last}")
        return index

    def current_device(self) -> int:
        raise NotImplementedError
