"""`caravan models`: what the model cache and Ollama's store hold."""

import argparse
import sys
from dataclasses import asdict

from caravan.deploy.in_use import is_in_use
from caravan.errors import UnknownSourceError, UserError
from caravan.store.cache import CachedModel, cache_dir
from caravan.store.inventory import list_cached, list_unfinished, remove_cached
from caravan.store.ollama.listing import list_ollama_models
from caravan.store.ollama.manifests import find_manifest
from caravan.terminal import count, one_line, print_json, size, table

SUMMARY = "list or remove cached models"
DESCRIPTION = (
    "List or remove the models in this machine's cache. Those of Ollama are listed too.\n"
    "They, and files of your own, are never removed."
)
EXAMPLES = """
  caravan models
  caravan models remove HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0
  caravan models remove HuggingFaceTB/SmolLM2-360M-Instruct    # every quantisation
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=["list", "remove"], default="list", help="default: list")
    add("names", nargs="*", default=[], metavar="NAME", help="to remove: SOURCE[:QUANT]")
    add("--json", action="store_true", help="print the models that were listed or removed")


def run(arguments: argparse.Namespace) -> None:
    if (arguments.action == "remove") != bool(arguments.names):
        raise UserError("write `caravan models`, or `caravan models remove NAME...`")
    if arguments.action == "remove":
        _remove(arguments.names, as_json=arguments.json)
    elif arguments.json:
        print_json([*_as_json(list_cached()), *_as_json(list_ollama_models(), "ollama")])
    else:
        _list()


def _list() -> None:
    models = list_cached()
    if models:
        rows = [(model.name, _size_of(model), model.revision or "") for model in models]
        print(table(("NAME", "SIZE", "REVISION"), rows), end="\n\n")
    total = size(sum(model.size_bytes for model in models))
    projectors = sum(model.is_projector for model in models)
    parts = sum(model.is_part for model in models)
    held = count(len(models) - projectors - parts, "model")
    held += f" and {count(projectors, 'projector')}" if projectors else ""
    held += f" and {count(parts, 'part')} of models" if parts else ""
    print(one_line(f"{held}, {total}, in {cache_dir()}"))
    for unfinished in list_unfinished():
        print(one_line(f"Unfinished: {size(unfinished.size_bytes)} of {unfinished.name}"))
    if any(model.damaged and not model.is_part for model in models):
        print("`caravan pull` replaces a damaged model.")
    if theirs := list_ollama_models():
        print("\nIn Ollama's store, and served by these names:\n")
        print(table(("NAME", "SIZE"), [(model.name, _size_of(model)) for model in theirs]))


def _size_of(model: CachedModel) -> str:
    return size(model.size_bytes) + (" (damaged)" if model.damaged else "")


def _remove(names: list[str], *, as_json: bool) -> None:
    removed: list[CachedModel] = []
    served = {model.path for model in list_cached() if is_in_use(model.path)}
    try:
        for name in dict.fromkeys(names):
            removed += _remove_one(name)
    finally:  # say what has gone even if a later name is mistyped
        for model in removed:
            if model.path in served:
                outcome = "fail when it next has to load: `caravan unload` it"
                outcome = "be copied again when it next has to load" if model.is_part else outcome
                warning = f"Warning: {model.name} is being served, and will {outcome}"
                print(one_line(warning), file=sys.stderr)
        if as_json:
            print_json(_as_json(removed))
        else:
            for model in removed:
                print(one_line(f"Removed {model.name} ({size(model.size_bytes)})"))


def _remove_one(name: str) -> list[CachedModel]:
    try:
        return remove_cached(name)
    except UnknownSourceError:
        if manifest := find_manifest(name):
            raise UserError(f"{name} is Ollama's: run `ollama rm {manifest.name}`") from None
        raise


def _as_json(models: list[CachedModel], store: str = "caravan") -> list[dict[str, object]]:
    return [asdict(model) | {"path": str(model.path), "store": store} for model in models]
