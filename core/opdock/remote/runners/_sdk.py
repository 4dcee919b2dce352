import importlib
from typing import Any

from opdock._text import describe_exception
from opdock.errors import OpdockError


def import_sdk(name: str) -> Any:
    """Import a runner's SDK. It has the name of the runner, and of opdock's extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise OpdockError(
            f"the {name} runner needs the {name} package.",
            found=describe_exception(error),
            fix=f'run `pip install ".[{name}]"` in the opdock checkout',
        ) from error
