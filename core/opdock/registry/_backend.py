import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import opdock
from opdock.errors import BackendUnavailableError
from opdock.hookspecs import Capability, Detection, Sources


class HookError(BackendUnavailableError):
    """A plugin misbehaved in one hook."""

    output = ""  # the end of what its process wrote


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What is known about one backend in this process."""

    name: str
    state: Literal["ready", "unavailable", "broken", "disabled"]
    reason: str  # how it was found, or why it cannot be used
    fix: str = ""
    provider: str = ""  # the distribution and its version
    output: str = ""  # the end of what its probe wrote to the terminal
    detection: Detection | None = None
    visibility_variables: Sequence[str] = ()
    capabilities: Sequence[Mapping[str, Capability]] = field(default=(), repr=False)
    # None stands for a callable, which a probe cannot send back.
    kernels: Mapping[str, Sources | None] = field(default_factory=dict, repr=False)

    def error(self) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"{self.name} cannot be used.", found=self.reason, fix=self.fix
        )


def sources_for(backend: Backend, by_backend: Mapping[str, Sources]) -> Sources | None:
    """Of the sources that an op's author gave, those that this backend builds."""
    names = backend.name, *(backend.detection.sources_from if backend.detection else ())
    return next((by_backend[name] for name in names if name in by_backend), None)


def claims(backend: Backend, capability: str, device_type: str, index: int | None) -> bool:
    """Whether the backend serves this device, and has the capability there in any form."""
    if backend.detection is None or backend.detection.device_type != device_type:
        return False
    answers = backend.capabilities[min(index or 0, len(backend.capabilities) - 1)]
    return answers[capability].support != "absent"


def version_mismatch(backend: Backend) -> str | None:
    """What to do, if its package asks for one version of opdock and this is another."""
    import importlib_metadata

    needs: Sequence[str] = ()
    with contextlib.suppress(importlib_metadata.PackageNotFoundError, ValueError):
        needs = importlib_metadata.requires(backend.provider.partition(" ")[0]) or ()
    for need in needs:
        pin = re.fullmatch(r"opdock *== *([\d.]+)", need)
        if pin and not re.fullmatch(rf"{re.escape(pin[1])}(\.0)*", opdock.__version__):
            return (
                f"{backend.provider} is for opdock {pin[1]}, and this is {opdock.__version__}; "
                "install the two at one version"
            )
    return None
