"""Each hook's contract. The registry checks a result's type; the rest is checked here."""

import os
from collections.abc import Callable, Sequence

from opdock import build, gpu
from opdock._text import listing
from opdock.errors import OpdockError
from opdock.hookspecs import CAPABILITIES, Sources, Unavailable
from opdock.testing._conformance import detection
from opdock.testing._conformance.subject import Skip, Subject, require

_LEFT_OUT = "not implemented"


def check(subject: Subject, hook: str, built_in_ops: Sequence[str]) -> str:
    if hook == "opdock_kernels":
        return _kernels(subject, built_in_ops)
    if hook in _RULES:
        return _RULES[hook](subject)
    if (arguments := subject.arguments_for(hook)) is None:
        raise Skip("there is nothing to ask it about")
    answer = subject.ask(hook, **arguments)
    if isinstance(answer, Unavailable):
        return detection.explained(hook, answer)
    return _LEFT_OUT if answer is None else "its answer has the right form"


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
    return f"{len(names)} answer(s), each with a reason{untried}" if names else _LEFT_OUT


def _kernels(subject: Subject, built_in_ops: Sequence[str]) -> str:
    kernels = subject.ask("opdock_kernels")
    for op, kernel in (kernels or {}).items():
        require(
            op in built_in_ops or "::" in op,
            f"the kernel {op!r} would never run, since no op has that name.",
            fix=f"use one of {listing(built_in_ops)}, or an opdock.Op's name, as namespace::name",
        )
        if isinstance(kernel, Sources):
            missing = [path for path in kernel.files if not os.path.isfile(path)]
            missing += [path for path in kernel.include_dirs if not os.path.isdir(path)]
            require(
                not missing,
                f"the sources of {op} are missing.",
                found=listing(map(os.fspath, missing)),
                fix="correct the paths, and see that the package's wheel holds these files",
            )
    return listing(kernels) if kernels else _LEFT_OUT


def _recipes(subject: Subject) -> str:
    if (arguments := subject.arguments_for("opdock_recipes")) is None:
        raise Skip("it has no sources, or no target to build them for")
    recipes = subject.ask("opdock_recipes", **arguments)
    if isinstance(recipes, Unavailable):
        return detection.explained("opdock_recipes", recipes)
    require(recipes, "it gives sources, and no way to build them.", fix="add opdock_recipes")
    again = subject.ask("opdock_recipes", **arguments)
    require(
        again == recipes,
        "opdock_recipes gives different answers to one question, so no build would be reused.",
        found=f"{recipes}\n{again}",
        fix="leave times, process ids and temporary names out of a recipe",
    )
    return f"{listing(each.toolchain for each in recipes)} for {arguments['target']}, repeatably"


def _targets(subject: Subject) -> str:
    present = subject.targets if subject.devices else []
    default = subject.ask("opdock_targets", requested=None, present=present)
    if default is None:
        return _LEFT_OUT
    if isinstance(default, Unavailable):
        return detection.explained("opdock_targets", default)
    require(default, "it has no default target.", fix="give one, or return Unavailable")
    named = subject.ask("opdock_targets", requested=default[0], present=[])
    require(
        isinstance(named, tuple) and default[0] in named,
        f"it refuses its own default target, {default[0]}.",
        found=repr(named),
        fix="accept every name that it gives",
    )
    nonsense = subject.ask("opdock_targets", requested="no-such-target", present=[])
    require(
        isinstance(nonsense, Unavailable),
        "it accepts a target that does not exist.",
        found=f"'no-such-target' gives {nonsense!r}",
        fix="return Unavailable, and list the targets that can be built",
    )
    detection.explained("opdock_targets", nonsense)
    return f"{listing(default)} by default; refuses others"


def _gpu_driver(subject: Subject) -> str:
    subject.need_import()
    if not subject.devices:
        raise Skip("no device was detected")
    driver = subject.ask("opdock_gpu_driver", isolated=False)
    if driver is None:
        return _LEFT_OUT
    require(
        isinstance(driver, gpu.Driver),
        "opdock_gpu_driver gives no driver.",
        found=repr(driver),
        fix="return an instance of a subclass of opdock.gpu.Driver",
    )
    for role in ("load_module", "get_function", "launch_kernel"):
        function = getattr(driver, role, "")
        require(
            function and hasattr(driver.library, function),
            f"the driver's {role} names no function of its library.",
            found=repr(function),
            fix="name the symbol as the library exports it, with any version suffix",
        )
    for method in ("use_device", "error_text"):
        is_inherited = getattr(type(driver), method) is getattr(gpu.Driver, method)
        require(not is_inherited, f"the driver has no {method}.", fix="define it")
    return f"{type(driver).__name__}, whose functions all exist"


def build_only(subject: Subject, op: str) -> str:
    """All that can be shown of a kernel with no device."""
    subject.need_import()
    name = next((each for each in subject.sources if op in (each, each.split("::")[-1])), None)
    if name is None:
        raise Skip("opdock_kernels gives no sources for it, and running it needs a device")
    if not subject.targets:
        raise OpdockError(
            f"there is no target to build {op} for.",
            fix="give a default in opdock_targets; `opdock report` says why a compiler is rejected",
        )
    for target in subject.targets:
        build.Request(subject.backend, name, subject.sources[name], target).obtain()
    return f"compiled for {listing(subject.targets)}, and not run"


_RULES: dict[str, Callable[[Subject], str]] = {
    "opdock_detect": detection.detect,
    "opdock_capabilities": _capabilities,
    "opdock_recipes": _recipes,
    "opdock_targets": _targets,
    "opdock_gpu_driver": _gpu_driver,
}
