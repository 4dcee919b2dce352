"""Answers to `opdock_detect`, for GPUs whose device type in torch is "cuda"."""

import os
from collections.abc import Sequence
from dataclasses import replace

from opdock import host
from opdock.gpu._torch_wheels import TorchWheel, install_command, torch_fix
from opdock.hookspecs import Detection, Device, Unavailable


def wrong_torch(
    found: str,
    platform: str,
    *,
    wheels: Sequence[TorchWheel] = (),
    cards: Sequence[Sequence[str]] = (),
) -> Unavailable:
    """For a machine that has the GPU, under a torch that was not built for `platform`."""
    torch = host.torch_build()
    if torch is None:
        problem = "torch is not installed"
    elif other := "ROCm" if torch.hip else "CUDA" if torch.cuda else None:
        problem = f"torch {torch.version} was built for {other}"
    else:
        problem = f"torch {torch.version} was built without {platform}"
    return Unavailable(
        reason=f"{found}, but {problem}",
        fix=torch_fix(
            f"set OPDOCK_ACCELERATOR=cpu, or install a {platform} build of torch", wheels, cards
        ),
    )


def detection(
    devices: Sequence[Device],
    *,
    found: str,
    driver_version: str,
    torch_targets: Sequence[str],
    masks: Sequence[str],
    visibility_variables: Sequence[str],
    wheels: Sequence[TorchWheel] = (),
) -> Detection | Unavailable:
    """Offer the devices, unless torch has kernels for none. No `torch_targets` means unknown.

    The first of `masks` that is set gives each device its selector.
    """
    unserved = [
        each for each in devices if torch_targets and not set(each.targets) & set(torch_targets)
    ]
    runnable = [each.targets for each in devices]
    if unserved:
        cards = ", ".join(f"device {each.index} ({each.name}, {each.arch})" for each in unserved)
        found += f", but torch has no kernels for {cards}; it has {', '.join(torch_targets)}"
    if len(unserved) == len(devices):
        return Unavailable(
            reason=found,
            fix=torch_fix(
                f"install a build of torch that targets {devices[0].arch}", wheels, runnable
            ),
            visibility_variables=visibility_variables,
        )
    if unserved:
        for_all = [w for w in wheels if all(set(card) & set(w.targets) for card in runnable)]
        if command := install_command(for_all, runnable):
            found += f"\nthis build serves every card:\n{command}"
    selectors = _selectors(masks, len(devices))
    return Detection(
        device_type="cuda",
        devices=[replace(each, selector=selectors[each.index]) for each in devices],
        priority=100,
        found=found,
        driver_version=driver_version,
        communication_backend="nccl" if os.name == "posix" else "gloo",
        visibility_variables=visibility_variables,
    )


def _selectors(variables: Sequence[str], count: int) -> list[str]:
    """How the first variable that is set names each visible device."""
    mask = next((os.environ[name] for name in variables if name in os.environ), "")
    entries = [entry.strip() for entry in mask.split(",") if entry.strip()]
    return entries[:count] if len(entries) >= count else [str(index) for index in range(count)]
