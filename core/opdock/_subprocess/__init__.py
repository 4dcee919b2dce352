"""The one way to run something in a child: a fork, a new interpreter or a tool.

A child has a process group of its own, or on Windows a job object, which ends with its `with`
block. Its output is captured, a function's result comes back as JSON data, and every wait has a
deadline.
"""

from opdock._subprocess._child import Child, wait_for_any
from opdock._subprocess._in_child import IN_PROBE, is_child, report
from opdock._subprocess._start import call, can_fork, fork, python, tool

__all__ = [
    "IN_PROBE",
    "Child",
    "call",
    "can_fork",
    "fork",
    "is_child",
    "python",
    "report",
    "tool",
    "wait_for_any",
]
