"""The one way to a `Config`, for the command's flags, `build_app` and `Cluster`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from caravan.config.errors import KeyPath, dotted, validate
from caravan.config.file import load_config
from caravan.config.schema import Config
from caravan.errors import UserError


def read_settings(settings: dict[str, Any], locate: Callable[[KeyPath], str] = dotted) -> Config:
    """`settings` is a whole config, or `config` as a file or a mapping, or one model's settings."""
    settings = _with_text_paths(settings)
    if "config" in settings:
        whole = settings.pop("config")
        if settings:
            raise UserError(f"config is given, so {min(settings)} belongs in it")
        return load_config(Path(whole)) if isinstance(whole, str) else validate(whole)
    if "model" in settings:
        if isinstance(settings.get("draft"), str):
            settings["draft"] = {"model": settings["draft"]}
        settings = {"models": [settings]}
    return validate(settings, locate)


def _with_text_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_text_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_text_paths(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
