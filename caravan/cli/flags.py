"""The flags that stand in for a config file, for every command that takes a config."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caravan.cli import llama_flags
from caravan.cli.options import hide_values
from caravan.config.keys import ADMIN_KEYS_VARIABLE, KEYS_VARIABLE, keys_in_list
from caravan.errors import UserError

if TYPE_CHECKING:
    from caravan.config.schema import Config, ModelConfig

# The setting that each flag fills, its spellings (llama-server's among them), value and help.
MODEL_FLAGS = {
    "model": ("--model -m", "MODEL", "the same as giving MODEL"),
    "name": ("--name --alias -a", "NAME", "the model's name in the API"),
    "replicas": ("--replicas", "N", "targets (default: one for each GPU, or one)"),
    "stages": (
        "--stages",
        "N",
        "divide each target's layers among N machines, GPUs or sets of cores",
    ),
    "prefill_replicas": ("--prefill-replicas", "N", "more targets, which only read long prompts"),
    "threads": ("--threads -t", "N", "for each target (default: its share of the cores)"),
    "gpus": ("--gpus", "N", "for each target: a fraction, several, or 0 for the CPU"),
    "n_gpu_layers": ("--n-gpu-layers -ngl", "N", "layers on the GPU (default: as many as fit)"),
    "kernels": ("--kernels", "auto|caravan|stock", "whose CPU kernels run (default: auto)"),
    "ctx_size": (
        "--ctx-size -c",
        "TOKENS",
        "the longest sequence (default: as trained, if it fits)",
    ),
    "kv_cells": ("--kv-cells", "N", "each target's KV cache, in tokens"),
    "parallel": ("--parallel -np", "N", "sequences that each target runs at once"),
    "task": ("--task", "TASK", "auto, generate, embed or rerank (default: auto)"),
    "chat_template": ("--chat-template-file", "FILE", "a Jinja template to use for chats"),
    "system_prompt": ("--system-prompt", "TEXT", "for a chat that begins with none of its own"),
    "stop": ("--stop", "TEXT", "ends any reply; give it once for each text"),
    "max_tokens": ("--max-tokens", "N", "no reply is longer"),
    "image_note": ("--image-note", "TEXT", "stands in the place of an image in a chat"),
    "draft.model": ("--draft --model-draft -md", "MODEL", "a small model that drafts tokens"),
    "draft.replicas": ("--draft-replicas", "N", "draft actors (default: 1)"),
    "speculation": ("--speculation", "auto|off|N", "tokens drafted each step (default: auto)"),
    "drafter": ("--drafter", "MODULE:NAME", "a DraftModel of your own"),
    "mmproj": ("--mmproj -mm", "SOURCE", "its projector for images or audio (default: its own)"),
    "encoder.replicas": ("--encoder-replicas", "N", "actors that run the projector (default: 1)"),
    "encoder.threads": ("--encoder-threads", "N", "cores for each (default: shares the targets')"),
    "encoder.gpus": ("--encoder-gpus", "N", "for each: a fraction, or 0 for the CPU"),
    "encoder.image_min_tokens": ("--image-min-tokens", "N", "a smaller image is scaled up"),
    "encoder.image_max_tokens": ("--image-max-tokens", "N", "a larger image is scaled down"),
}
CLUSTER_FLAGS = {
    "host": ("--host", "HOST", "the address to listen on (default: 127.0.0.1)"),
    "port": ("--port", "PORT", "default: 8000"),
    "router.policy": ("--policy", "POLICY", "kv, least-loaded or round-robin (default: kv)"),
    "access.api_key_file": ("--api-key-file", "FILE", "keys that clients may use, one on a line"),
    "access.admin_key_file": ("--admin-key-file", "FILE", "keys that may load and unload models"),
    "models_dir": ("--models-dir", "DIR", "its GGUF files are loaded when a request names one"),
    "max_loaded_models": ("--max-loaded-models --models-max", "N", "default: as many as fit"),
    "access.cors_origins": ("--cors-origins", "URL,...", "web pages that may call (default: none)"),
    "media_hosts": ("--media-host", "HOST", "images may be URLs there; give it once for each"),
    "disk_cache.path": ("--disk-cache", "DIR", "keep prefixes there too, across restarts"),
    "disk_cache.size_mb": ("--disk-cache-mb", "MIB", "its size on each machine (default: 10240)"),
    "logs.format": ("--log-format", "text|json", "default: text"),
}
# What llama-server takes to mean "choose for me".
_AUTOMATIC = (
    *(("ctx_size", "0"), ("threads", "-1"), ("parallel", "-1")),
    *(("n_gpu_layers", "auto"), ("max_tokens", "-1")),
    *(("encoder.image_min_tokens", "-1"), ("encoder.image_max_tokens", "-1")),
)
_REPEATED = ("stop", "media_hosts")


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", type=Path, help="a YAML file of settings")
    add("--offline", action="store_true", help="download nothing")
    add("--cached-models", action="store_true", help="load any cached model that a request names")
    for flag, purpose, variable in (
        ("--api-key", "that clients may use", KEYS_VARIABLE),
        ("--admin-key", "that may load and unload models", ADMIN_KEYS_VARIABLE),
    ):
        description = f"keys {purpose}; also read from {variable}"
        add(flag, action="append", default=[], metavar="KEY,...", help=description)
    add_model_arguments(parser)
    _add_group(parser, "the cluster", CLUSTER_FLAGS)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        metavar="MODEL",
        help="a GGUF file, a folder of safetensors, a Hugging Face org/repo[:QUANT],"
        " or the NAME[:TAG] of a model that Ollama has downloaded",
    )
    group = _add_group(parser, "the model", MODEL_FLAGS)
    group.add_argument("--no-mmproj", "--no-mmproj-auto", action="store_true", help="text only")
    llama_flags.add_flags(parser)


def _add_group(
    parser: argparse.ArgumentParser, title: str, flags: dict[str, tuple[str, str, str]]
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(title)
    for setting, (spellings, value, description) in flags.items():
        action = "append" if setting in _REPEATED else "store"
        group.add_argument(
            *spellings.split(), action=action, dest=setting, metavar=value, help=description
        )
    return group


def read_model(arguments: argparse.Namespace) -> "ModelConfig":
    """One model's settings, from a parser that has only `add_model_arguments`."""
    nothing = dict.fromkeys([*CLUSTER_FLAGS, "config", "offline", "cached_models"])
    keys: dict[str, list[str]] = {"api_key": [], "admin_key": []}
    return read_config(argparse.Namespace(**vars(arguments) | nothing | keys)).models[0]


def read_config(arguments: argparse.Namespace, *, may_be_empty: bool = False) -> "Config":
    for flag in ("--api-key", "--admin-key"):
        hide_values(flag)  # before the slow imports

    from caravan.config.entry import read_settings
    from caravan.config.errors import KeyPath, dotted

    flags = {setting: row[0].split()[0] for setting, row in (MODEL_FLAGS | CLUSTER_FLAGS).items()}
    given = {key: value for key in flags if (value := getattr(arguments, key)) is not None}
    if arguments.source is not None:
        if "model" in given:
            raise UserError("give the model once: as MODEL or with --model")
        given["model"] = arguments.source
    if given.get("n_gpu_layers") == "all":
        given["n_gpu_layers"] = "-1"

    settings: dict[str, Any]
    if arguments.config:
        if clash := next((key for key in given if key in MODEL_FLAGS), None):
            what = "MODEL" if clash == "model" else flags[clash]
            setting = "extra_pools" if clash == "prefill_replicas" else clash
            raise UserError(f"{what} does not go with --config: set {setting} in the file")
        in_file = read_settings({"config": arguments.config})
        settings = in_file.model_dump()
    elif may_be_empty and not (given.keys() & MODEL_FLAGS.keys() or arguments.llama_flags):
        settings = {"models": []}
    elif "model" not in given:
        raise UserError("name a model, as in `caravan serve model.gguf`, or give --config FILE")
    elif "draft.replicas" in given and "draft.model" not in given:
        raise UserError("--draft-replicas needs --draft")
    else:
        settings = {"models": [{}]}
    if arguments.no_mmproj and "model" not in given:
        settings["mmproj_auto"] = False
    elif arguments.no_mmproj and given.setdefault("mmproj", "off") != "off":
        raise UserError("--no-mmproj contradicts --mmproj")
    settings |= {name: True for name in ("offline", "cached_models") if getattr(arguments, name)}
    for key, value in given.items():
        if (key, value) not in _AUTOMATIC:
            section = settings["models"][0] if key in MODEL_FLAGS else settings
            parent, _, name = key.rpartition(".")
            if parent:
                section[parent] = section.get(parent) or {}
                section = section[parent]
            section[name] = value
    filled = {key: flags[key] for key in given} | llama_flags.apply_flags(arguments, settings)
    flags |= filled
    if "prefill_replicas" in given:
        _add_prefill_pool(settings["models"][0])
        flags |= {
            f"extra_pools[0].{key}": flags["prefill_replicas"] for key in ("replicas", "role")
        }
    flags["encoder"] = next((f for key, f in filled.items() if key.startswith("encoder.")), "")

    def locate(path: KeyPath) -> str:
        whole = path[:-1] if path[-2:-1] and path[-2] in _REPEATED else path
        key = dotted(whole).removeprefix("models[0].")
        if "prefill_replicas" in given and key not in flags:
            key = key.removeprefix("extra_pools[0].")
        return flags.get(key, dotted(path))

    config = read_settings(settings, locate)
    for keys in arguments.api_key:
        config.access.add_keys(keys_in_list(keys, "--api-key"))
    for keys in arguments.admin_key:
        config.access.add_keys(keys_in_list(keys, "--admin-key"), admin=True)
    if arguments.config:
        config.origin.file, config.origin.as_read = in_file.origin.file, in_file.origin.as_read
    if config.models_dir and not Path(config.models_dir).expanduser().is_dir():
        raise UserError(f"models_dir {config.models_dir} is not a folder")
    return config


def _add_prefill_pool(model: dict[str, Any]) -> None:
    """Its targets are like the model's own."""
    from caravan.config.pools import ExtraPoolConfig

    inherited = {"context", "ctx_size", "stages"}
    alike = ExtraPoolConfig.model_fields.keys() - inherited
    pool = {name: value for name, value in model.items() if name in alike}
    model["extra_pools"] = [pool | {"role": "prefill", "replicas": model.pop("prefill_replicas")}]
