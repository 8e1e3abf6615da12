"""Finds what would stop a cluster from starting, before anything slow has been started."""

import errno
import importlib
import os
import socket
import sys
from pathlib import Path

from caravan.deploy.config import Config, ModelConfig, PoolConfig
from caravan.deploy.errors import UserError
from caravan.deploy.models.inspect import check_draft, inspect_model
from caravan.deploy.models.resolve import resolve_model


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # `localhost` may list ::1 first, where clients of 127.0.0.1 would find nothing.
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=2048)
    except (socket.gaierror, UnicodeError):
        raise UserError(f"cannot listen on {host}: no such host") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} is in use; choose another with --port") from None
        reason = os.strerror(error.errno) if error.errno else error
        raise UserError(f"cannot listen on {host} port {port}: {reason}") from None


def fetch(pool: PoolConfig, offline: bool) -> Path:
    return resolve_model(pool.model, offline=offline, revision=pool.revision)


def on_this_node(model: ModelConfig, offline: bool) -> ModelConfig:
    """Fetches and checks a model and its draft. The result has their paths, and a known task."""
    path = fetch(model, offline)
    task = inspect_model(path).task if model.task == "auto" else model.task
    if task != "generate" and (model.draft or model.drafter):
        raise UserError(f"{model.name} does not generate text, so a draft is of no use to it")
    found = model.model_copy(deep=True, update={"model": str(path), "revision": None, "task": task})
    if found.draft:
        draft_path = fetch(found.draft, offline)
        check_draft(path, draft_path)
        found.draft.model, found.draft.revision = str(draft_path), None
    return found


def with_local_files(config: Config) -> Config:
    for model in config.models:
        if model.drafter:
            _check_drafter(model.drafter)
        for template in (model.chat_template, *(alias.chat_template for alias in model.aliases)):
            if template and not os.path.isfile(os.path.expanduser(template)):
                raise UserError(f"chat_template {template} is not a file")
    models = [on_this_node(model, config.offline) for model in config.models]
    return config.model_copy(update={"models": models})


def _check_drafter(drafter: str) -> None:
    module, _, name = drafter.partition(":")
    sys.path.insert(0, os.getcwd())  # as Ray does for the target
    try:
        getattr(importlib.import_module(module), name)
    except Exception as error:
        raise UserError(f"cannot load the drafter {drafter}: {error}") from None
    finally:
        sys.path.remove(os.getcwd())
