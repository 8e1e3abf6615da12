"""`caravan load`: one more model on a server that is running."""

import argparse
import os
from typing import Any

from caravan.cli import flags, options
from caravan.errors import UserError

SUMMARY = "add a model to a running server, or swap one"
DESCRIPTION = """Load a model, with the flags that `caravan serve` has for one. It replaces any
model of the same name. Without --replicas it gives way when another needs its memory."""
EXAMPLES = """
  caravan load HuggingFaceTB/SmolLM2-360M-Instruct --name chat
  caravan load better.gguf --name chat      # swaps the weights
  caravan load chat --lora sql=sql.gguf     # changes a model that is served
  caravan load embedder.gguf --replicas 1   # stays in memory
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "caravan load MODEL [options]"
    options.add_admin_flags(parser)
    flags.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.source is None and arguments.model is None:
        raise UserError("name a model, as in `caravan load model.gguf`")
    settings = flags.read_model(arguments).model_dump(mode="json", exclude_unset=True)
    options.change_server(arguments, "/models/load", _with_absolute_paths(settings))


def _with_absolute_paths(value: Any, key: str = "") -> Any:
    """The server has another working directory."""
    if isinstance(value, dict) and key != "chat_template_kwargs":
        return {name: _with_absolute_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_absolute_paths, value))
    if key == "mmproj" and value in ("auto", "off"):
        return value
    if key in ("model", "mmproj", "chat_template") and isinstance(value, str):
        path = os.path.expanduser(value)  # a folder may end in :QUANT
        if os.path.exists(path) or os.path.isdir(path.rpartition(":")[0]):
            return os.path.abspath(path)
    return value
