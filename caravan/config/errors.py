"""Says what is wrong with a config in one line, in the terms that its author used."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from caravan.config.fields import SettingError
from caravan.config.keys import KEYS_VARIABLE
from caravan.config.schema import Config
from caravan.errors import UserError, did_you_mean
from caravan.llama.options import ContextOptions

KeyPath = tuple[str | int, ...]


def dotted(path: KeyPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".") or "the config"


def validate(settings: object, locate: Callable[[KeyPath], str] = dotted) -> Config:
    """`locate` names the place that a setting came from: its line in a file, or its flag."""
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        # A mistyped key also leaves the intended one missing; the mistyping is the cause.
        fault = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        path, complaint = _explain(fault)
        raise UserError(f"{locate(path)}: {complaint}") from None


def _explain(fault: ErrorDetails) -> tuple[KeyPath, str]:
    path = fault["loc"]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        return (*path, *cause.path), str(cause)
    if fault["type"] == "extra_forbidden":
        return path, f"unknown setting{_suggest(path)}"
    if fault["type"] == "missing":
        return path, "is required"
    if fault["type"] in ("model_type", "dict_type"):
        complaint = "should hold `key: value` settings"
    elif fault["type"] == "too_short":
        return path, "should not be empty"
    else:
        complaint = str(cause or fault["msg"]).removeprefix("Input ").removeprefix("String ")
    shown = fault["input"]
    kind = {dict: "a mapping", list: "a list", type(None): "empty"}.get(type(shown))
    return path, f"{complaint}, not {kind or repr(shown)[:80]}"


def _suggest(path: KeyPath) -> str:
    section: type[BaseModel] = Config
    for step in path[:-1]:
        if isinstance(step, str):
            section = _section_in(section.model_fields[step].annotation) or section
    key, known = str(path[-1]).lower().replace("-", "_"), list(section.model_fields)
    if key in ("api_key", "api_keys"):
        return f"; give keys in access.api_key_file or in the variable {KEYS_VARIABLE}"
    here = tuple(step for step in path[:-1] if isinstance(step, str))
    homes = [home[:-1] for home in setting_paths() if home[-1] == key]
    if key in {option.name for option in fields(ContextOptions)}:
        homes += [home for home in setting_paths() if home[-1] == "context"]
    if key not in known and homes:
        home = min(homes, key=lambda home: (home[: len(here)] != here, len(home)))
        return f"; it belongs under {'.'.join(home) or 'the top level'}"
    return did_you_mean(key, known, "docs/config.md lists them")


def setting_paths(section: type[BaseModel] = Config) -> list[tuple[str, ...]]:
    """Every key of the config, sections too, each before those that it holds."""
    paths: list[tuple[str, ...]] = [(name,) for name in section.model_fields]
    for name, field in section.model_fields.items():
        if inner := _section_in(field.annotation):
            paths += [(name, *path) for path in setting_paths(inner)]
    return paths


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)
