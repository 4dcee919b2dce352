"""Checks of the hooks that say how to build. None of them needs a device."""

import shutil

from opdock import build, registry
from opdock._text import listing
from opdock.build import _fallback
from opdock.errors import OpdockError
from opdock.hookspecs import Sources, Unavailable
from opdock.registry._op_names import BUILT_IN
from opdock.testing._conformance import detection
from opdock.testing._conformance.subject import NOT_IMPLEMENTED, Skip, Subject, require

_LANGUAGES = ("c++", "cuda", "hip", "sycl")


def recipes(subject: Subject) -> str:
    subject.need_import()
    if not subject.sources:
        return "it has no sources to build"
    if (arguments := subject.arguments_for("opdock_recipes")) is None:
        raise Skip("its sources are missing, or it has no target to build them for")
    ways = subject.ask("opdock_recipes", **arguments)
    if isinstance(ways, Unavailable):
        return detection.check_refusal("opdock_recipes", ways)
    require(ways, "it gives sources, and no way to build them.", fix="add opdock_recipes")
    again = subject.ask("opdock_recipes", **arguments)
    require(
        again == ways,
        "opdock_recipes gives different answers to one question, so no build would be reused.",
        found=f"{ways}\n{again}",
        fix="leave times, process ids and temporary names out of a recipe",
    )
    toolchains = dict.fromkeys(each.toolchain for each in ways)
    return f"{listing(toolchains)} for {arguments['target']}, repeatably"


def targets(subject: Subject) -> str:
    present = subject.targets if subject.devices else []
    default = subject.ask("opdock_targets", requested=None, present=present)
    if default is None:
        return NOT_IMPLEMENTED
    if isinstance(default, Unavailable):
        return detection.check_refusal("opdock_targets", default)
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
    detection.check_refusal("opdock_targets", nonsense)
    return f"{listing(default)} by default; refuses others"


def build_only(subject: Subject, op: str) -> str:
    """With no device, a kernel can only be compiled."""
    subject.need_import()
    name, sources = _sources_of(subject, op)
    if sources is None:
        raise Skip("it has no sources for this backend, and running it needs a device")
    if not subject.targets:
        raise OpdockError(
            f"there is no target to build {op} for.",
            fix="give a default in opdock_targets; `opdock report` says why a compiler is rejected",
        )
    for target in subject.targets:
        build.Request(subject.backend, name, sources, target).obtain()
    return f"compiled for {listing(subject.targets)}, and not run"


def fallback_warning(subject: Subject, op: str) -> str:
    """A line to add if the op's first toolchain failed. Nobody sees a worker process's log."""
    if not _fallback.reported:
        return ""
    message = _fallback.reported.get((subject.name, _sources_of(subject, op)[0]))
    return f"\nwarning: {message}" if message else ""


def _sources_of(subject: Subject, op: str) -> tuple[str, Sources | None]:
    """The op's full name, and its sources: the plugin's, else those that its author gave."""
    for name, sources in subject.sources.items():
        if op in (name, name.split("::")[-1]):
            return name, sources
    if op in BUILT_IN:
        return op, None
    from opdock.ops._definition import definition  # imports torch

    declared = definition(op)
    own = registry.sources_for(subject.backend, declared.buildable)
    return declared.name, subject.sources.get(declared.name, own)


def find_library(subject: Subject) -> str:
    answer = subject.ask("opdock_find_library", name="no-such-library")
    require(
        answer is None,
        "it answers for a library that is not its vendor's.",
        found=f"'no-such-library' gives {answer!r}",
        fix="return None for other names, so that other backends are asked",
    )
    return "it leaves other vendors' libraries alone"


def extension_compiler(subject: Subject) -> str:
    hook = "opdock_extension_compiler"
    arguments = subject.arguments_for(hook) or {}
    seen = []
    for language in _LANGUAGES:
        arguments["language"] = language
        answer = subject.ask(hook, **arguments)
        if isinstance(answer, Unavailable):
            seen.append(f"{language}: {detection.check_refusal(hook, answer)}")
        elif answer is not None:
            require(
                shutil.which(answer.command[0]),
                f"its {language} compiler is no program that can be run.",
                found=answer.command[0],
                fix="give one that exists, or return Unavailable",
            )
            seen.append(f"{language}: {answer.name}")
    return "; ".join(seen) or NOT_IMPLEMENTED
