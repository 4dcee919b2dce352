"""Checks of a backend's state, and of `opdock_detect`."""

import os

from opdock.errors import OpdockError
from opdock.hookspecs import Broken, Detection, Unavailable
from opdock.registry._output import summarize_output
from opdock.testing._conformance.subject import Subject, require


def state(subject: Subject) -> str:
    backend = subject.backend
    may_be_absent = not subject.use_device and not subject.is_too_new
    if backend.state == "ready" or (backend.state == "unavailable" and may_be_absent):
        return f"{backend.state}: {backend.reason}"
    raise OpdockError(
        f"{backend.name} is {backend.state}.",
        found=f"{backend.reason}\n{summarize_output(backend.output)}".strip(),
        fix=backend.fix,
    )


def detect(subject: Subject) -> str:
    answer = subject.ask("opdock_detect", started=[])
    if not isinstance(answer, Detection):
        return check_refusal("opdock_detect", answer)
    first = subject.backend.detection
    require(
        subject.backend.state == "broken" or (first and identity(first) == identity(answer)),
        "opdock_detect gives different answers in two probes.",
        found=f"{identity(first) if first else subject.backend.reason}\n{identity(answer)}",
        fix="make it repeatable: every rank of a job must come to the same choice",
    )
    for device in answer.devices:
        require(
            not device.targets or device.arch in device.targets,
            f"device {device.index} cannot run what is built for it.",
            found=f"its arch is {device.arch!r}, and its targets are {list(device.targets)}",
            fix="list its arch among its targets",
        )
    uuids = [device.uuid for device in answer.devices if device.uuid]
    require(
        len(set(uuids)) == len(uuids),
        "two devices have one UUID.",
        found=", ".join(uuids),
        fix="give each its own, or none",
    )
    masked = _obeys_mask(subject, answer) if answer.visibility_variables else ""
    return f"{len(answer.devices)} {answer.device_type} device(s), repeatably{masked}"


def identity(detection: Detection) -> tuple[object, ...]:
    devices = [(device.name, device.arch, device.uuid) for device in detection.devices]
    return detection.device_type, detection.priority, devices


def check_refusal(hook: str, refusal: Unavailable | Broken) -> str:
    kind = type(refusal).__name__
    require(
        refusal.reason.strip() and refusal.fix.strip(),
        f"{hook} says no without a reason and a next step.",
        found=repr(refusal),
        fix=f"give {kind} both a reason and a fix",
    )
    return f"{kind}, with a reason and a fix"


def _obeys_mask(subject: Subject, detection: Detection) -> str:
    """Setting the first visibility variable to a device's selector must show only that device."""
    variable, last = detection.visibility_variables[0], detection.devices[-1]
    selector = last.selector or str(last.index)
    before, os.environ[variable] = os.environ.get(variable), selector
    try:
        answer = subject.ask("opdock_detect", started=[])
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before
    shown = [(each.name, each.uuid) for each in getattr(answer, "devices", ())]
    require(
        shown == [(last.name, last.uuid)],
        f"{variable}={selector} does not show device {last.index} alone.",
        found=f"it shows {shown}",
        fix="obey the first of visibility_variables, and give each Device its selector",
    )
    return f"; obeys {variable}"
