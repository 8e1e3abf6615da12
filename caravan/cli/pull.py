"""`caravan pull`: fills the model cache ahead of serving."""

import argparse

from caravan.terminal import one_line, print_json

SUMMARY = "download or convert models into the cache"
DESCRIPTION = "Download or convert models into the cache, and print the path of each GGUF."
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
    add("--json", action="store_true", help="print each model's path and size")


def run(arguments: argparse.Namespace) -> None:
    from caravan.llama.gguf_file import shard_paths
    from caravan.llama.sidecars import find_head
    from caravan.store.resolve import resolve_model

    pulled = []
    for source in arguments.sources:
        path = resolve_model(source, revision=arguments.revision, resume=True)
        files = [*shard_paths(path), find_head(path)]
        size_bytes = sum(file.stat().st_size for file in files if file)
        pulled.append({"model": source, "path": str(path), "size_bytes": size_bytes})
        if not arguments.json:
            print(one_line(path), flush=True)
    if arguments.json:
        print_json(pulled)
