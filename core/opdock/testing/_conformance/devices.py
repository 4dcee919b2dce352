"""torch must see the devices that the plugin sees."""

import torch

from opdock._text import describe_exception
from opdock.errors import OpdockError
from opdock.testing._conformance.subject import Subject, require


def check(subject: Subject) -> str:
    accelerator = subject.accelerator()
    try:
        places = subject.torch_devices()
        count = torch.get_device_module(accelerator.device_type).device_count()
        sums = [torch.arange(100.0).to(place).add(1).sum().item() for place in places]
        for device in subject.devices:
            accelerator.synchronize(device)
    except Exception as error:
        raise OpdockError(
            f"torch cannot use {accelerator.device_type} devices.",
            found=describe_exception(error),
            fix="correct device_type, or return Unavailable under a torch that lacks the device",
        ) from None
    require(
        count == len(places) and set(sums) == {5050},
        "torch and the plugin disagree on the devices.",
        found=f"the plugin lists {len(places)}, and torch {count}; 1 to 100 add up to {sums}",
        fix="list the devices that torch sees, in its order",
    )
    named = subject.backend.detection and subject.backend.detection.communication_backend
    require(
        not (named and torch.distributed.is_available())
        or torch.distributed.is_backend_available(named),
        f"torch.distributed has no backend {named!r}.",
        fix="correct communication_backend, or leave it out",
    )
    return f"torch computes on {', '.join(map(str, places))}"
