"""Becomes `sitecustomize` in a job: profiles each Python process from `import torch` to its exit.

A process that never imports torch pays nothing.
"""

import atexit
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any


class _AfterTorch:
    """Stays in place until torch is really imported: libraries often only look for it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_profile(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _start(module)

        spec.loader.exec_module = execute_and_profile
        return spec


def _start(torch: ModuleType) -> None:
    reports = os.environ["_OPDOCK_REPORTS"]
    profiler = torch.profiler.profile(record_shapes=True)
    profiler.start()
    atexit.register(_report, profiler, reports, os.getpid())


def _report(profiler: Any, reports: str, pid: int) -> None:
    if pid != os.getpid():  # a fork has only a copy of its parent's events
        return
    profiler.stop()
    stem = os.path.join(reports, f"torch-{pid}")
    profiler.export_chrome_trace(f"{stem}.json")
    totals = profiler.key_averages()
    on_device = any(getattr(each, "self_device_time_total", 0) for each in totals)
    order = "self_device_time_total" if on_device else "self_cpu_time_total"
    with open(f"{stem}.txt", "w", encoding="utf-8") as summary:
        summary.write(totals.table(sort_by=order, row_limit=50))


def _run_hidden_sitecustomize() -> None:
    rest = [each for each in sys.path if each != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize" and "_OPDOCK_REPORTS" in os.environ:
    sys.meta_path.insert(0, _AfterTorch())
    _run_hidden_sitecustomize()
