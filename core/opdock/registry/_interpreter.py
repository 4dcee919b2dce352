"""Starts a clean Python interpreter that can import what this one can."""

import json
import os
import subprocess
import sys
from typing import Any

from opdock.registry._probe import MARKER

_OPDOCK_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

# `-c` puts the working folder first on sys.path, so that goes before anything is imported.
_BOOTSTRAP = """\
import sys
sys.path[:] = sys.argv[2:]
import json
from {module} import main
main(*json.loads(sys.argv[1]))
"""


def search_path() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, str)]


def start(module: str, arguments: list[Any], **options: Any) -> "subprocess.Popen[bytes]":
    """Run `main(*arguments)` of one of opdock's modules. Raises OSError where that cannot be."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("there is no Python interpreter to start")
    try:
        here = os.getcwd()
    except OSError:
        here = ""
    path = [entry for entry in search_path() if entry not in ("", ".", here)]
    command = [sys.executable, "-W", "ignore", "-c", _BOOTSTRAP.format(module=module)]
    return subprocess.Popen(
        [*command, json.dumps(arguments), *path, _OPDOCK_HOME],
        stdin=subprocess.DEVNULL,
        env={**os.environ, MARKER: "1"},
        start_new_session=True,
        **options,
    )
