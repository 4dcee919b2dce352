"""Checks that an integration's packages are installed, and names the extra that brings them."""

import importlib.util

from opdock.errors import OpdockError


def require(extra: str, *packages: str, user: str = "") -> None:
    """Raise unless these packages are installed. None of them is imported."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise OpdockError(
                f"opdock.{user or f'integrations.{extra}'} needs the {package} package.",
                found=f"{package} is not installed",
                fix=f'run `pip install ".[{extra}]"` in the opdock checkout',
            )
