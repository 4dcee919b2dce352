"""Each hook's contract. The registry checks a result's type; the rest is checked here."""

import os
from collections.abc import Callable

from opdock import gpu
from opdock._text import listing
from opdock.hookspecs import CAPABILITIES, Sources, Unavailable
from opdock.registry._op_names import BUILT_IN
from opdock.testing._conformance import building, detection
from opdock.testing._conformance.subject import NOT_IMPLEMENTED, Skip, Subject, require

_ABSTRACT_METHODS = {
    gpu.Driver: ("use_device", "error_text"),
    gpu.Runtime: ("load_binary", "find_kernel", "queue_kernel"),
}


def check(subject: Subject, hook: str) -> str:
    if hook in _RULES:
        return _RULES[hook](subject)
    return NOT_IMPLEMENTED if subject.ask(hook) is None else "its answer has the right form"


def _capabilities(subject: Subject) -> str:
    if not subject.devices:
        raise Skip("no device was detected")
    names: dict[str, None] = {}
    for device in subject.devices:
        for name, claim in (subject.ask("opdock_capabilities", device=device) or {}).items():
            require(claim.reason.strip(), f"{name} has no reason.", fix="say how that is known")
            names[name] = None
    own = [name for name in names if name not in CAPABILITIES]
    untried = f"; its own cannot be tried: {listing(own)}" if own else ""
    return f"{len(names)} answer(s), each with a reason{untried}" if names else NOT_IMPLEMENTED


def _kernels(subject: Subject) -> str:
    kernels = subject.ask("opdock_kernels")
    for op, kernel in (kernels or {}).items():
        require(
            op in BUILT_IN or "::" in op,
            f"the kernel {op!r} would never run, since no op has that name.",
            fix=f"use one of {listing(BUILT_IN)}, or an opdock.Op's name, as namespace::name",
        )
        if isinstance(kernel, Sources):
            missing = [path for path in kernel.files if not os.path.isfile(path)]
            missing += [path for path in kernel.include_dirs if not os.path.isdir(path)]
            require(
                not missing,
                f"the sources of {op} are missing.",
                found=listing(map(str, missing)),
                fix="correct the paths, and see that the package's wheel holds these files",
            )
    return listing(kernels) if kernels else NOT_IMPLEMENTED


def _usage(subject: Subject) -> str:
    if not subject.devices:
        raise Skip("no device was detected")
    answers = subject.ask("opdock_usage", devices=subject.devices)
    if answers is None:
        return NOT_IMPLEMENTED
    require(
        len(answers) == len(subject.devices),
        f"opdock_usage gives {len(answers)} answer(s) for {len(subject.devices)} device(s).",
        fix="give a Usage or an Unavailable for each device, in their order",
    )
    refusals = [each for each in answers if isinstance(each, Unavailable)]
    said = [detection.check_refusal("opdock_usage", each) for each in refusals]
    return said[0] if said else f"it reads {len(answers)} device(s)"


def _gpu_driver(subject: Subject) -> str:
    subject.need_import()
    if not subject.devices:
        raise Skip("no device was detected")
    driver = subject.ask("opdock_gpu_driver", isolated=False)
    if driver is None:
        return NOT_IMPLEMENTED
    require(
        isinstance(driver, gpu.Runtime),
        "opdock_gpu_driver gives no driver.",
        found=repr(driver),
        fix="return an instance of a subclass of opdock.gpu.Runtime or opdock.gpu.Driver",
    )
    base = gpu.Driver if isinstance(driver, gpu.Driver) else gpu.Runtime
    for role in ("load_module", "get_function", "launch_kernel") if base is gpu.Driver else ():
        function = getattr(driver, role, "")
        require(
            function and hasattr(driver.library, function),
            f"the driver's {role} names no function of its library.",
            found=repr(function),
            fix="name the symbol as the library exports it, with any version suffix",
        )
    for method in _ABSTRACT_METHODS[base]:
        is_inherited = getattr(type(driver), method) is getattr(base, method)
        require(not is_inherited, f"the driver has no {method}.", fix="define it")
    return f"{type(driver).__name__}, whose functions all exist"


_RULES: dict[str, Callable[[Subject], str]] = {
    "opdock_detect": detection.detect,
    "opdock_capabilities": _capabilities,
    "opdock_kernels": _kernels,
    "opdock_recipes": building.recipes,
    "opdock_targets": building.targets,
    "opdock_gpu_driver": _gpu_driver,
    "opdock_usage": _usage,
    "opdock_find_library": building.find_library,
    "opdock_extension_compiler": building.extension_compiler,
}
