"""The parts of the contract that annotations cannot state."""

import os
import re
from collections.abc import Mapping
from typing import Any

from opdock.hookspecs import Detection, ExtensionCompiler, Library, Recipe, Sources, Usage
from opdock.registry._serialize import ContractViolation, validate

_FILE_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)

#: `opdock new` refuses these, and an op's sources are checked against them for typos.
USUAL_NAMES = ("generic", "cpu", "cuda", "rocm", "sim", "xpu", "mps")


def check(result: Any) -> None:
    """Raise `ContractViolation` if a hook's result, already of the right type, makes no sense."""
    if isinstance(result, dict):
        result = tuple(result.values())
    if isinstance(result, tuple):
        for item in result:
            check(item)
    elif isinstance(result, Detection):
        _check_detection(result)
    elif isinstance(result, Sources):
        _require(bool(result.files), "Sources.files must name at least one file")
        for path in (*result.files, *result.include_dirs):
            _require(os.path.isabs(path), f"paths in Sources must be absolute, not {path!r}")
    elif isinstance(result, Usage):
        _require((result.free_memory or 0) >= 0, "free_memory is negative")
        _require(0 <= (result.utilization or 0) <= 100, "utilization must be from 0 to 100")
    elif isinstance(result, Recipe):
        _check_recipe(result)
    elif isinstance(result, Library):
        for path in (*result.files, *result.include_dirs):
            _require(os.path.isabs(path), f"paths in a Library must be absolute, not {path!r}")
    elif isinstance(result, ExtensionCompiler):
        _require(bool(result.command), "an ExtensionCompiler needs a command")
        check(result.runtime)


def checked_sources(by_backend: object, what: str) -> dict[str, Sources]:
    """Hold a user's sources to the same rules as a plugin's."""
    try:
        sources: dict[str, Sources] = validate(by_backend, Mapping[str, Sources], what)
        check(sources)
    except ContractViolation as error:
        raise ValueError(str(error)) from None
    return sources


def _check_detection(detection: Detection) -> None:
    _require(
        detection.device_type.isidentifier(),
        f"device_type must be a torch device type such as 'cuda', not {detection.device_type!r}",
    )
    _require(bool(detection.devices), "a Detection needs a device; with none, return Unavailable")
    indices = [device.index for device in detection.devices]
    _require(indices == list(range(len(indices))), f"devices must count from 0, not {indices}")
    _require(all(d.total_memory >= 0 for d in detection.devices), "total_memory is negative")


def _check_recipe(recipe: Recipe) -> None:
    _require(bool(recipe.steps), "a Recipe needs a step")
    made: set[str] = set()
    for step in recipe.steps:
        _require(bool(step.command), "a Step needs a command")
        _require(
            bool(_FILE_NAME.fullmatch(step.output)) and step.output not in made,
            f"a Step's output must be a plain file name of its own, not {step.output!r}",
        )
        _require(
            not step.depfile or bool(_FILE_NAME.fullmatch(step.depfile)),
            f"a Step's depfile must be a plain file name, not {step.depfile!r}",
        )
        _require(made.issuperset(step.needs), f"{step.output} needs what no earlier step makes")
        made.add(step.output)


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise ContractViolation(rule)
