"""A Hugging Face model's settings for `generate`, which one that is made from a config lacks."""

import json
from collections.abc import Mapping
from typing import Any

from opdock._log import warn


def _settings_of(model: object) -> Any:
    settings = getattr(model, "generation_config", None)
    return settings if hasattr(settings, "to_diff_dict") else None


def to_save(model: object) -> dict[str, Any] | None:
    if (settings := _settings_of(model)) is None:
        return None
    saved = {}
    for name, value in vars(settings).items():
        if value is not None and not name.startswith("_"):
            try:
                saved[name] = json.loads(json.dumps(value, default=lambda array: array.tolist()))
            except (AttributeError, TypeError):
                warn(f"generation_config.{name} is not plain data, so set it again after loading")
    return saved


def restore(model: Any, saved: Mapping[str, Any] | None) -> None:
    if saved is not None and (settings := _settings_of(model)) is not None:
        # Its constructor would refuse settings that only a call of `generate` completes.
        model.generation_config = type(settings)()
        vars(model.generation_config).update(saved)
