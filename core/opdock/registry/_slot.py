"""The registry's state for one backend: its plugin, and the cached result of its probe."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from opdock import _subprocess
from opdock._log import warn_once
from opdock.errors import OpdockError
from opdock.hookspecs import CAPABILITIES, Broken, Capability, Detection, Sources, Unavailable
from opdock.registry._backend import Backend
from opdock.registry._plugin import (
    HOOK_NAMES,
    Plugin,
    PluginFault,
    guarded,
    import_target,
    validate_result,
)
from opdock.registry._probe import Answer, Question
from opdock.registry._serialize import serialize, validate


class Slot:
    def __init__(self, name: str, provider: str, target: str = "", local: object = None) -> None:
        self.name, self.provider, self.target = name, provider, target
        self.local = local  # a plugin that lives in this process, and so cannot be isolated
        self._plugin: Plugin | None = None
        self._hooks: Sequence[str] = HOOK_NAMES  # those that it may have
        self._backend: Backend | None = None
        self._masks: dict[str, str | None] = {}

    def question(self, hook: str | None, arguments: dict[str, Any]) -> Question:
        return Question(self.name, self.target, hook, arguments)

    def plugin(self) -> Plugin:
        """The plugin in this process. Call it only once the probe has passed."""
        if self._plugin is None:
            self._plugin = Plugin(import_target(self.target) if self.local is None else self.local)
        return self._plugin

    def call_here(
        self, hook: str, calls: Sequence[dict[str, Any]], is_rehearsed: bool
    ) -> list[Any]:
        """Call a hook in this process. In a user's program, its first call is rehearsed."""
        if is_rehearsed or self.local is not None or _subprocess.is_child():
            return [self.plugin().call(hook, arguments) for arguments in calls]
        if hook not in self._hooks:
            return [None] * len(calls)  # so a load from a bundle may need no child and no import
        from opdock.registry._rehearsal import rehearsed  # detection never needs it

        plan = [(hook, serialize(arguments)) for arguments in calls]
        detection = self._backend and self._backend.detection
        if detection and hook == "opdock_recipes":
            plan.append(("opdock_gpu_driver", {}))  # a load asks this next, so it shares the child
        is_started = detection and detection.device_type != "cpu" and self._torch_has_started()
        with rehearsed(self.target, plan, bool(is_started)):
            return [self.plugin().call(hook, arguments) for arguments in calls]

    def known(self) -> Backend | None:
        """The cached result, unless a visibility variable changed before the device started."""
        for variable, value in self._masks.items():
            if os.environ.get(variable) != value and not self._torch_has_started():
                return None
        return self._backend

    def _torch_has_started(self) -> bool:
        detection = self._backend and self._backend.detection
        module = sys.modules.get(f"torch.{detection.device_type}") if detection else None
        return bool(getattr(module, "is_initialized", bool)())

    def record(self, answer: Answer) -> Backend:
        self._masks = {}
        if answer.fault is not None:
            return self.mark_broken(answer.fault, output=answer.output)
        try:
            with guarded("its probe"):
                return self._record_detection(answer.value, answer.output)
        except PluginFault as fault:
            return self.mark_broken(str(fault), output=answer.output)

    def _record_detection(self, detected: dict[str, Any], output: str) -> Backend:
        result: Detection | Unavailable | Broken
        result = validate_result("opdock_detect", detected["detection"])
        if isinstance(result, Broken):
            return self.mark_broken(result.reason, result.fix, output)
        self._masks = {name: os.environ.get(name) for name in result.visibility_variables}
        if isinstance(result, Unavailable):
            fix = result.fix or "choose another backend"
            return self._keep(state="unavailable", reason=result.reason, fix=fix, output=output)
        if len(detected["capabilities"]) != len(result.devices):
            raise PluginFault("its probe did not give capabilities for each device")
        unclaimed = Capability(support="absent", reason=f"the {self.name} plugin does not claim it")
        kernels = validate_result("opdock_kernels", detected["kernels"]) or {}
        self._hooks = validate(detected["hooks"], Sequence[str], "its hooks")
        return self._keep(
            state="ready",
            reason=result.found or f"its plugin found {len(result.devices)} device(s)",
            output=output,
            detection=result,
            capabilities=tuple(
                dict.fromkeys(CAPABILITIES, unclaimed)
                | (validate_result("opdock_capabilities", claims) or {})
                for claims in detected["capabilities"]
            ),
            kernels={op: k if isinstance(k, Sources) else None for op, k in kernels.items()},
        )

    def mark_broken(self, reason: str, fix: str = "", output: str = "") -> Backend:
        fix = fix or f"repair or remove {self.provider}, or set OPDOCK_DISABLE={self.name}"
        summary = f"the {self.name} backend is broken, and is skipped."
        warn_once(str(OpdockError(summary, found=reason, fix=fix)))
        self._masks = {}
        return self._keep(state="broken", reason=reason, fix=fix, output=output)

    def _keep(self, **facts: Any) -> Backend:
        self._backend = Backend(
            name=self.name, provider=self.provider, visibility_variables=tuple(self._masks), **facts
        )
        return self._backend

    def disabled(self) -> Backend:
        return Backend(
            name=self.name,
            provider=self.provider,
            state="disabled",
            reason="OPDOCK_DISABLE names it",
            fix="remove it from OPDOCK_DISABLE",
        )
