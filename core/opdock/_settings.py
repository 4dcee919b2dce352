"""The environment variables that opdock reads. Each is read when needed, and none is written."""

import math
import os
from collections.abc import Callable

from opdock.errors import OpdockError

MATMUL_ENGINES = ("torch", "torch-fp32", "onednn", "onednn-fp32")
_SWITCH = {"1": True, "true": True, "yes": True, "on": True}
_SWITCH |= {"0": False, "false": False, "no": False, "off": False}


def _read(name: str) -> str:
    return os.environ.get(name, "").strip()


def _invalid(name: str, wanted: str) -> OpdockError:
    return OpdockError(
        f"{name} has a value that opdock cannot use.",
        found=repr(os.environ[name]),
        fix=f"set it to {wanted}, or unset it",
    )


def _whole_number(name: str, least: int) -> int | None:
    text = _read(name)
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10) or int(text) < least:
        raise _invalid(name, f"a whole number from {least} up")
    return int(text)


def _seconds(name: str, default: int) -> float:
    try:
        seconds = float(_read(name) or default)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise _invalid(name, f"a number of seconds above 0, such as {default}")
    return seconds


def _switch(name: str) -> bool | None:
    text = _read(name).lower()
    if text and text not in _SWITCH:
        raise _invalid(name, "1 or 0")
    return _SWITCH.get(text)


def forced_accelerator() -> str | None:
    return _read("OPDOCK_ACCELERATOR").lower() or None


def disabled_backends() -> list[str]:
    return _read("OPDOCK_DISABLE").lower().replace(",", " ").replace(";", " ").split()


def probe_timeout() -> float:
    return _seconds("OPDOCK_PROBE_TIMEOUT", default=60)


def build_timeout(default: int) -> float:
    return _seconds("OPDOCK_BUILD_TIMEOUT", default)


def cache_dir() -> str | None:
    return os.environ.get("OPDOCK_CACHE_DIR") or None


def require_native() -> bool:
    return bool(_switch("OPDOCK_REQUIRE_NATIVE"))


def verify_kernels() -> bool:
    return _switch("OPDOCK_VERIFY") is not False


def precompile() -> bool | None:
    return _switch("OPDOCK_PRECOMPILE")


def matmul() -> str | None:
    name = _read("OPDOCK_MATMUL").lower()
    if name not in ("", "auto", *MATMUL_ENGINES):
        raise _invalid("OPDOCK_MATMUL", f"one of auto, {', '.join(MATMUL_ENGINES)}")
    return name if name in MATMUL_ENGINES else None


def max_jobs() -> int | None:
    return _whole_number("MAX_JOBS", least=1)


def local_rank() -> int | None:
    return _whole_number("LOCAL_RANK", least=0)


#: What `opdock report` shows, each with a reader that raises if its value cannot be used.
#: They are named one by one, so that a report pasted in public holds no other variable.
VARIABLES: dict[str, Callable[[], object] | None] = {
    "OPDOCK_ACCELERATOR": None,
    "OPDOCK_DISABLE": None,
    "OPDOCK_PROBE_TIMEOUT": probe_timeout,
    "OPDOCK_REQUIRE_NATIVE": require_native,
    "OPDOCK_CACHE_DIR": None,
    "OPDOCK_PREBUILT_PATH": None,
    "OPDOCK_PRECOMPILE": precompile,
    "OPDOCK_BUILD_TIMEOUT": lambda: build_timeout(default=1800),
    "OPDOCK_VERIFY": verify_kernels,
    "OPDOCK_MATMUL": matmul,
    "OPDOCK_SIM": None,
    "CXX": None,
    "MAX_JOBS": max_jobs,
    "LOCAL_RANK": local_rank,
}
