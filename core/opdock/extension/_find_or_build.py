"""For a call that is not in the index: choose compilers, find libraries, then look up or build."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from opdock._log import warn_once
from opdock._text import printable
from opdock.build import _cache, _compile, _flags, _inputs, _ninja
from opdock.build._builder import Job
from opdock.build._deadline import FOR_AN_EXTENSION, Deadline
from opdock.extension import _call_index, _compilers, _libraries, _needs, _precompiled
from opdock.extension._arguments import TORCH_FOLDER, Extension
from opdock.extension._dlopen import Binary
from opdock.extension._plan import BuildPlan
from opdock.hookspecs import Library, Recipe, Sources
from opdock.registry import Backend


def obtain(
    extension: Extension, content: str, index: _call_index.CallIndex | None, verbose: bool
) -> Binary:
    found = [_libraries.search(name) for name in extension.libraries]
    plan = _plan(extension, [each.library for each in found])
    for warning in plan.warnings:
        warn_once(warning)
    deadline = Deadline(extension.title, FOR_AN_EXTENSION)
    job = _job(plan, content, index.cache if index else None, verbose, deadline)
    path = (job.cached() or _compile.build(job, deadline)).path
    binary = Binary(path, plan.host.compiler.command, plan.preload)
    if index and path.parent == job.entry:
        index.record(
            binary,
            variables=plan.variables,
            tools=[tool for each in plan.compilers for tool in each.tools],
            files=[*plan.files, *(each.described_by for each in found if each.described_by)],
            devices=plan.devices,
            warnings=plan.warnings,
        )
    return binary


def _plan(extension: Extension, libraries: list[Library]) -> BuildPlan:
    needs = _needs.of(extension)
    host_standard = _needs.standard(extension, extension.flags, needs)
    host = _compilers.for_host(extension, host_standard)
    if needs.python:
        _needs.check_python_headers(extension)
    if extension.language is None:
        return BuildPlan(extension, needs, host, None, libraries, extension.link_flags)
    standard = _needs.standard(extension, extension.device_flags, needs)
    device = _compilers.for_device(extension, standard, host.compiler)
    named, link_flags = _vendor_libraries(device.backend, extension.link_flags)
    return BuildPlan(extension, needs, host, device, [*libraries, *named], link_flags)


def _vendor_libraries(backend: Backend, flags: list[str]) -> tuple[list[Library], list[str]]:
    """Takes out such flags as -lcublas. Wheels hold no libcublas.so for the linker to find."""
    libraries, rest = [], []
    for option, value in _flags.pairs(flags, ["-l"]):
        is_unresolved = option and not _libraries.linked_file(value, flags)
        if is_unresolved and isinstance(found := _libraries.ask_vendor(backend, value), Library):
            libraries.append(found)
        else:
            rest.append(option + value)
    return libraries, rest


def _job(
    plan: BuildPlan, content: str, cache: Path | None, verbose: bool, deadline: Deadline
) -> Job:
    extension, recipe = plan.extension, plan.recipe()

    @contextlib.contextmanager
    def stage(work: Path) -> Iterator[Recipe]:
        faster = plan.recipe(_precompiled.speed_up_flags(plan, cache, work, deadline))
        try:
            with plan.staging.created_in(work):
                yield faster
        finally:
            if verbose:
                print(printable(_ninja.transcript(faster, work)), file=sys.stderr)

    sources = Sources(files=extension.own_files(), include_dirs=extension.own_folders())
    movable = Sources(
        files=sources.files,
        include_dirs=[*sources.include_dirs, TORCH_FOLDER, _needs.PYTHON_HEADERS],
    )
    facts = (
        _call_index.torch_identity() if plan.needs.torch == "this build" else plan.needs.torch,
        _call_index.python_identity() if plan.needs.python else "",
        extension.processor,
        plan.devices,
        plan.link_flags,  # an rpath is absolute, so its location must be in the key
        [(each.name, each.version) for each in plan.libraries],
    )
    key = _inputs.build_key(content, movable, ascii(facts), recipe)
    entry = cache and _cache.op_folder(cache, "extension", "binaries", extension.name) / key
    return Job(extension.title, recipe, sources, content, cache, entry, stage, _needs.VERSIONED)
