"""`caravan pull`: fills the model cache ahead of serving."""

import argparse
from pathlib import Path

from caravan.terminal import one_line, print_json

SUMMARY = "download or convert models into the cache"
DESCRIPTION = (
    "Download or convert models into the cache, with their projectors for images and audio,\n"
    "and print the path of each model's GGUF."
)
EXAMPLES = """
  caravan pull HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0
  caravan pull ./my-checkpoint:Q4_K_M
  caravan pull org/big-GGUF:Q4_K_M org/small-GGUF:Q8_0 --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="MODEL",
        help="an org/repo[:QUANT] or its URL, a folder[:QUANT], or Ollama's NAME[:TAG] to check it",
    )
    add("--revision", metavar="NAME", help="the repository's branch, tag or commit")
    projector = parser.add_mutually_exclusive_group().add_argument
    projector("--mmproj", metavar="SOURCE", help="fetch this projector, and not the model's own")
    projector("--no-mmproj", action="store_true", help="fetch no projector")
    add("--json", action="store_true", help="print each model's path and size")


def run(arguments: argparse.Namespace) -> None:
    from caravan.llama.gguf_file import shard_paths
    from caravan.llama.sidecars import find_head
    from caravan.store.resolve import resolve_model

    mmproj = "off" if arguments.no_mmproj else arguments.mmproj or "auto"
    pulled = []
    for source in arguments.sources:
        path = resolve_model(source, revision=arguments.revision, resume=True)
        projector = _pull_projector(source, path, mmproj, arguments.revision)
        files = [*shard_paths(path), find_head(path), projector]
        size_bytes = sum(file.stat().st_size for file in files if file)
        pulled.append({"model": source, "path": str(path), "size_bytes": size_bytes})
        if projector:
            pulled[-1]["mmproj"] = str(projector)
        if not arguments.json:
            print(one_line(path), flush=True)
    if arguments.json:
        print_json(pulled)


def _pull_projector(source: str, model: Path, mmproj: str, revision: str | None) -> Path | None:
    """Unlike `serve`, it fails if the model's own does not arrive: a start may be offline."""
    from caravan.store.cache import noted_projector
    from caravan.store.projectors import UnfitProjectorError, find_projector, warn_of_text_only
    from caravan.store.sources import hub_is_off

    required = bool(noted_projector(model)) and not hub_is_off()
    try:
        return find_projector(source, model, mmproj, revision=revision, required=required)
    except UnfitProjectorError as error:
        if mmproj != "auto":
            raise
        warn_of_text_only(source, error)
        return None
