"""Keeps secrets that a plugin or a compiler repeats out of a report."""

import os
import re
from typing import Any

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|COOKIE|(^|_)(API|ACCESS)?KEY($|_)", re.I
)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_SHORTEST = 6  # shorter values are switches, such as TOKENIZERS_PARALLELISM=false
_MASK = "***"


def redacted(value: Any) -> Any:
    """JSON data without the values of secret-looking variables, and without logins in URLs."""
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    if not isinstance(value, str):
        return value
    secrets = (text for name, text in os.environ.items() if _SECRET_NAME.search(name))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            value = value.replace(secret, _MASK)
    return _LOGIN_IN_URL.sub(_MASK, value)
