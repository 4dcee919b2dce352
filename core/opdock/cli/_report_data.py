"""Gathers the report as plain data. It imports no torch and no plugin, and builds nothing."""

import contextlib
import dataclasses
import itertools
import os
import platform
from collections.abc import Iterator
from typing import Any

import opdock
from opdock import _settings, build, host, registry
from opdock.accelerator import _selection
from opdock.build import _bundle
from opdock.build._prebuild import Published
from opdock.cli._published import published_sources
from opdock.errors import BackendUnavailableError, OpdockError
from opdock.hookspecs import Device, Sources

FORMAT = 1


def collect_report() -> dict[str, Any]:
    problems: list[str] = []
    described = []
    chosen, trace = None, []
    try:
        detected = registry.backends()
        published = _published_sources(problems)
        answers = {
            each.name: _toolchains_libraries_and_ops(each, published, problems) for each in detected
        }
        backends = registry.backends()  # a later hook may have shown one to be broken
        described = [_describe(backend) | answers[backend.name] for backend in backends]
        for before, after in zip(detected, backends, strict=True):
            if before.state == "ready" != after.state:
                problems.append(
                    f"{after.name} passes detection, so programs may choose it, but it is broken"
                )
        problems += filter(None, map(registry.version_mismatch, backends))
        if forced := _selection.forced():
            chosen = _selection.find(forced)[0].name
            trace = [f"{chosen}: named by OPDOCK_ACCELERATOR"]
        else:
            choice = registry.choose(detected)  # programs choose by detection alone
            chosen, trace = choice.backend.name if choice.backend else None, list(choice.trace)
        trace += _who_runs_ops(chosen)
    except OpdockError as error:
        problems.append(str(error))
    for read in filter(None, _settings.VARIABLES.values()):
        try:
            read()
        except OpdockError as error:
            if str(error) not in problems:
                problems.append(str(error))
    torch = host.torch_build()
    if torch is None:
        problems.append("torch is not installed; install it with `pip install torch`")
    if [backend["name"] for backend in described] == ["generic"]:
        problems.append("no plugin is installed; add an extra (cpu, cuda or rocm) for native ops")
    masks = [name for backend in described for name in backend["visibility_variables"]]
    cache = build.cache_folder()
    return {
        "format": FORMAT,
        "versions": {
            "opdock": opdock.__version__,
            "python": platform.python_version(),
            "torch": torch and torch.version,
            "platform": f"{platform.system()} {platform.machine()}",
        },
        "accelerator": chosen,
        "choice": trace,
        "backends": described,
        "bundles": _bundle.survey(problems),
        "cache": cache and str(cache),
        "environment": {
            n: os.environ[n] for n in (*_settings.VARIABLES, *masks) if n in os.environ
        },
        "problems": problems,
    }


def _who_runs_ops(chosen: str | None) -> list[str]:
    """A line, if it is not the chosen backend: ops follow their tensors' device type."""
    backend = registry.backend(chosen) if chosen else None
    if not (backend and backend.detection and backend.kernels):
        return []
    kind = backend.detection.device_type
    other = registry.backend_for(kind)
    if other is None or other.name == backend.name:
        return []
    return [f"ops on {kind} tensors go to {other.name}, unless OPDOCK_DISABLE names it"]


def _published_sources(problems: list[str]) -> dict[str, Published]:
    return published_sources(
        lambda op, error: problems.append(f"{error.summary.removesuffix('.')}: {error.found}")
    )


def _describe(backend: registry.Backend) -> dict[str, Any]:
    detection = backend.detection
    devices = zip(detection.devices if detection else (), backend.capabilities, strict=True)
    return {
        "name": backend.name,
        "state": backend.state,
        "reason": backend.reason,
        "fix": backend.fix,
        "provider": backend.provider,
        "output": backend.output,
        "device_type": detection and detection.device_type,
        "driver_version": detection and detection.driver_version,
        "communication_backend": detection and detection.communication_backend,
        "visibility_variables": list(backend.visibility_variables),
        "devices": [
            dataclasses.asdict(device)
            | {"capabilities": {name: dataclasses.asdict(each) for name, each in claims.items()}}
            for device, claims in devices
        ],
    }


def _toolchains_libraries_and_ops(
    backend: registry.Backend, published: dict[str, Published], problems: list[str]
) -> dict[str, Any]:
    answers: dict[str, Any] = {"toolchains": [], "libraries": {}, "ops": []}
    if backend.state not in ("ready", "unavailable"):
        return answers

    def ask(hook: str) -> Any:
        try:
            return registry.ask(backend.name, hook)
        except registry.HookError as error:
            problems.append(str(error))
            return None

    try:
        # A machine with no device can still build for one, so its toolchains matter.
        toolchains = ask("opdock_toolchains") or ()
        answers["toolchains"] = [dataclasses.asdict(each) for each in toolchains]
        if backend.detection:
            answers["libraries"] = ask("opdock_libraries") or {}
            targets = {device.arch: device for device in backend.detection.devices}
            published_here = {
                op: own
                for op, by in published.values()
                if (own := registry.sources_for(backend, by))
            }
            kernels = {**published_here, **backend.kernels}
            answers["ops"] = _ops(backend, kernels, list(targets.values()))
            if toolchains and all(each.rejected for each in toolchains):
                for op in answers["ops"]:
                    if op["status"] == "not built":
                        op.update(
                            status="reference", reason="every compiler is rejected", fix="see above"
                        )
    except BackendUnavailableError:
        pass  # the registry has noted the fault
    return answers


def _ops(
    backend: registry.Backend, kernels: dict[str, Sources | None], devices: list[Device]
) -> list[dict[str, str]]:
    rows, requests = [], []
    for (name, sources), device in itertools.product(kernels.items(), devices):
        row = {"name": name, "target": device.arch, "status": "plugin"}
        row |= {"file": "", "reason": "", "fix": ""}
        rows.append(row)
        if sources is not None:
            with _noting_failure(row):
                requests.append((row, build.Request(backend, name, sources, device)))
    build.Request.plan_together([request for _, request in requests])
    for row, request in requests:
        with _noting_failure(row):
            artifact = request.look_up()
            row["status"] = artifact.origin if artifact else "not built"
            row["file"] = str(artifact.path) if artifact else ""
    return rows


@contextlib.contextmanager
def _noting_failure(row: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except opdock.BuildError as error:
        row.update(status="reference", reason=error.found, fix=error.fix)
