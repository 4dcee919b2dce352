"""The packages that only some features need. A fix names the package, and not opdock's extra:
that can be asked for only where opdock came from, which may be gone."""

import importlib
import importlib.util
from typing import Any

from opdock._text import describe_exception
from opdock.errors import OpdockError


def require(user: str, *packages: str, requirement: str = "") -> None:
    """Raise unless these packages are installed. None of them is imported."""
    if missing := [each for each in packages if importlib.util.find_spec(each) is None]:
        raise _lacking(user, missing[0], "it is not installed", requirement or " ".join(missing))


def import_package(user: str, package: str, requirement: str = "") -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise _lacking(user, package, describe_exception(error), requirement or package) from error


def _lacking(user: str, package: str, found: str, requirement: str) -> OpdockError:
    fix = f"run `pip install {requirement}`"
    return OpdockError(f"{user} needs the {package} package.", found=found, fix=fix)
