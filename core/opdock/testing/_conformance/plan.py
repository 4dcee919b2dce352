"""Which checks there are. They follow the hooks, the capabilities and the ops that exist."""

from collections.abc import Sequence

from opdock.hookspecs import CAPABILITIES
from opdock.registry._op_names import op_names, require_known
from opdock.registry._plugin import HOOK_NAMES
from opdock.testing._conformance import building, detection, hooks, side_effects
from opdock.testing._conformance.subject import Subject

#: These observe the plugin's first import, so each needs a new process.
IN_A_NEW_PROCESS = {
    "start-up": side_effects.start_up,
    "silence": side_effects.silence,
    "fork-safety": side_effects.fork_safety,
}


def check_names(ops: Sequence[str] | None) -> list[str]:
    if isinstance(ops, str):
        raise TypeError(f"ops must be a list of names, such as [{ops!r}]")
    # An op that a test declares itself goes by its qualified name.
    require_known(op for op in ops or () if "::" not in op)
    return [
        "backend",
        *(f"hook:{hook}" for hook in HOOK_NAMES),
        *IN_A_NEW_PROCESS,
        "devices",
        "methods",
        *(f"capability:{name}" for name in CAPABILITIES),
        *(f"op:{op}" for op in dict.fromkeys(op_names() if ops is None else ops)),
    ]


def run(check: str, subject: Subject) -> str:
    kind, _, name = check.partition(":")
    if kind == "backend":
        return detection.state(subject)
    if kind == "hook":
        return hooks.check(subject, name)
    if kind in IN_A_NEW_PROCESS:
        return IN_A_NEW_PROCESS[kind](subject)
    if kind == "op":
        return _check_op(subject, name) + building.fallback_warning(subject, name)
    subject.accelerator()  # or skip, before torch is imported
    from opdock.testing._conformance import capabilities, devices, methods

    if kind == "devices":
        return devices.check(subject)
    if kind == "methods":
        return methods.check(subject)
    return capabilities.check(subject, name)


def _check_op(subject: Subject, op: str) -> str:
    if not subject.use_device:
        return building.build_only(subject, op)
    subject.accelerator()  # or skip, before torch is imported
    from opdock.testing._conformance import kernels

    return kernels.check(subject, op)
