"""Imports one plugin and calls its hooks. Everything that can be caught becomes a `PluginFault`.

Each plugin has its own pluggy manager, so one's failure never touches another's registration.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import pluggy

from opdock import _signals, _subprocess
from opdock._text import describe_exception, listing
from opdock.hookspecs import CONTRACT_VERSION, Detection, Hooks, Unavailable
from opdock.registry import _rules
from opdock.registry._serialize import ContractViolation, serialize, validate

HOOK_NAMES = tuple(name for name in vars(Hooks) if name.startswith("opdock_"))
UPGRADE = "upgrade opdock"  # the fix for a plugin that needs a newer contract
OnStage = Callable[[str], None]


class PluginFault(Exception):
    """The plugin misbehaved. The message says where and how."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output  # the end of what its process wrote, if it had one to itself


def validate_result(hook: str, result: object) -> Any:
    checked = validate(result, getattr(Hooks, hook).__annotations__["return"], "its result")
    _rules.check(checked)
    return checked


@contextlib.contextmanager
def guarded(stage: str) -> Iterator[None]:
    try:
        yield
    except (PluginFault, KeyboardInterrupt):
        raise
    except BaseException as error:
        if not _subprocess.is_child():  # in a child, any handler is the plugin's own
            _signals.reraise_if_from_handler(error)
        if isinstance(error, ContractViolation):
            raise PluginFault(f"{stage} broke the contract: {error}") from error
        if isinstance(error, SystemExit):
            raise PluginFault(f"{stage} called exit({error.code!r})") from error
        raise PluginFault(f"{stage} raised {describe_exception(error)}") from error


def import_target(target: str) -> object:
    with guarded(f"importing {target}"):
        return resolve_target(target)


def resolve_target(target: str) -> object:
    """The object that an entry point's `module` or `module:attribute` names."""
    module, _, attributes = target.partition(":")
    path = attributes.split(".") if attributes else []
    return functools.reduce(getattr, path, importlib.import_module(module))


class Plugin:
    def __init__(self, implementation: object, on_stage: OnStage = lambda stage: None) -> None:
        self._on_stage = on_stage
        self._manager = pluggy.PluginManager("opdock")
        self._manager.add_hookspecs(Hooks)
        with guarded("registering its hooks"):
            declared = getattr(implementation, "OPDOCK_CONTRACT", CONTRACT_VERSION)
            self._contract: int = validate(declared, int, "OPDOCK_CONTRACT")
            if self._contract <= CONTRACT_VERSION:
                self._register(implementation)

    def _register(self, implementation: object) -> None:
        self._manager.register(implementation, name="plugin")
        for hook in self._manager.get_hookcallers(implementation) or ():
            optional = all(each.optionalhook for each in hook.get_hookimpls())
            if hook.name not in HOOK_NAMES and not optional:
                raise PluginFault(f"{hook.name} is not a hook; the hooks are {listing(HOOK_NAMES)}")
        for name in HOOK_NAMES:
            if hasattr(implementation, name) and not self.implements(name):
                raise PluginFault(f"{name} is not marked with @opdock.hookimpl")
        if not self.implements("opdock_detect"):
            raise PluginFault("it has no opdock_detect hook, which every backend needs")

    def implements(self, hook: str) -> bool:
        return bool(getattr(self._manager.hook, hook).get_hookimpls())

    def call(self, hook: str, arguments: dict[str, Any]) -> Any:
        self._on_stage(hook)
        hints = getattr(Hooks, hook).__annotations__
        arguments = {name: validate(value, hints[name], name) for name, value in arguments.items()}
        with guarded(hook):
            return validate_result(hook, getattr(self._manager.hook, hook)(**arguments))

    def detect(self, started: object = ()) -> dict[str, Any]:
        """Call the hooks that detection needs, and return their results as JSON data."""
        if self._contract > CONTRACT_VERSION:
            needs = f"it needs plugin contract {self._contract}, and this opdock has"
            too_new = Unavailable(reason=f"{needs} {CONTRACT_VERSION}", fix=UPGRADE)
            return {"detection": serialize(too_new)}
        detection = self.call("opdock_detect", {"started": started})
        answer = {"detection": detection}
        if isinstance(detection, Detection):
            answer["capabilities"] = [
                self.call("opdock_capabilities", {"device": device}) for device in detection.devices
            ]
            answer["kernels"] = self.call("opdock_kernels", {})
            answer["hooks"] = list(filter(self.implements, HOOK_NAMES))
        return dict(serialize(answer))
