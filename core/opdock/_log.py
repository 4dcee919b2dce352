"""Faults go to `logging`, never to `warnings`: `-W error` must not make one fatal."""

from opdock._text import printable

_said: set[str] = set()


def warn_once(message: str, key: str = "") -> None:
    if (key or message) not in _said:
        _said.add(key or message)
        warn(message)


def warn(message: str) -> None:
    import logging  # slow to import, and a healthy start never needs it

    logging.getLogger("opdock").warning("opdock: %s", printable(message))
