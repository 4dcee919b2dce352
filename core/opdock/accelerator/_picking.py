"""Finds the least busy device. Devices are read in a probe, so that no context starts on them."""

import numbers
import time
from typing import TYPE_CHECKING, NamedTuple

from opdock import registry
from opdock._log import warn, warn_once
from opdock._table import size
from opdock.errors import OpdockError
from opdock.hookspecs import Device, Unavailable, Usage

if TYPE_CHECKING:
    from opdock.accelerator._accelerator import Accelerator

POLL_SECONDS = 1.0


class _Reading(NamedTuple):
    device: Device
    free: int
    utilization: int | None

    def rank(self) -> tuple[float, int]:
        """Least is best. Where a device cannot say how busy it is, its memory in use stands in."""
        in_use = 100 * (1 - self.free / max(self.device.total_memory, self.free, 1))
        return in_use if self.utilization is None else self.utilization, -self.free

    def __str__(self) -> str:
        busy = "" if self.utilization is None else f", and is {self.utilization}% busy"
        return f"device {self.device.index} ({self.device.name}) has {size(self.free)} free{busy}"


def pick(accelerator: "Accelerator", min_memory: float, wait: float) -> int:
    for name, value, unit in (("min_memory", min_memory, "bytes"), ("wait", wait, "seconds")):
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError(f"{name} must be a number of {unit}, not {value!r}")
        if not value >= 0:
            raise ValueError(f"{name} must be 0 {unit} or more, not {value}")
    totals = [device.total_memory or 1 << 62 for device in accelerator.devices]  # 0 is unknown
    if min_memory > max(totals):
        raise OpdockError(
            f"no {accelerator.name} device could ever have {min_memory:,} bytes free.",
            found=f"the largest has {size(max(totals))} in all",
            fix="lower min_memory, which is in bytes",
        )
    if len(totals) == 1 and not min_memory:
        return 0
    wanted = f"no {accelerator.name} device has {size(int(min_memory))} free"
    give_up, has_said = time.monotonic() + wait, False
    while True:
        readings = _read(accelerator)
        if fitting := [each for each in readings if each.free >= min_memory]:
            return min(fitting, key=_Reading.rank).device.index
        if (left := give_up - time.monotonic()) <= 0:
            raise OpdockError(
                wanted + (f", after {wait:g} s." if wait else "."),
                found="\n".join(map(str, readings)),
                fix="lower min_memory, or give `wait` more seconds for other programs to end",
            )
        if not has_said:
            warn(f"{wanted}; waiting for up to {wait:g} s")
            has_said = True
        time.sleep(min(POLL_SECONDS, left))


def _read(accelerator: "Accelerator") -> list[_Reading]:
    devices = accelerator.devices
    answers = dict(zip(devices, _ask(accelerator), strict=True))
    usages = {device: each for device, each in answers.items() if isinstance(each, Usage)}
    if len(devices) == 1 and not usages:  # torch may start it, since there is no other
        return [_Reading(devices[0], accelerator.available_memory(0), None)]
    for device, answer in answers.items():
        if isinstance(answer, Unavailable):
            outcome = (
                f"passes over {accelerator.name} device {device.index}"
                if usages
                else f"cannot see what other programs use of the {accelerator.name} devices"
            )
            warn_once(
                str(OpdockError(f"pick_device {outcome}.", found=answer.reason, fix=answer.fix))
            )
    readings = []
    for device, usage in (usages or dict.fromkeys(devices, Usage())).items():
        bounds = accelerator._memory_bounds(device.index)
        bounds += [] if usage.free_memory is None else [usage.free_memory]
        readings.append(_Reading(device, min(bounds, default=0), usage.utilization))
    return readings


def _ask(accelerator: "Accelerator") -> list[Usage | Unavailable]:
    devices, provider = accelerator.devices, accelerator.backend.provider
    reason = f"{provider} gives no opdock_usage for each device"
    try:
        # The CPU is one device, whose figures are this process's own to read.
        if accelerator.device_type != "cpu" or len(devices) > 1:
            answers = registry.ask(accelerator.name, "opdock_usage", devices=devices)
            if answers and len(answers) == len(devices):
                return list(answers)
    except registry.HookError as error:
        reason = error.found
    return [Unavailable(reason=reason, fix="repair or upgrade it, or name a device")] * len(devices)
