"""The ways in which people name a Hugging Face repository: by its id, as Ollama does, or by URL."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from caravan.errors import UserError
from caravan.llama.gguf_file import shard_names

_REPOSITORY = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^?#]*).*", re.I)
_PAGE = re.compile(r"([^/]+/[^/]+)/(tree|blob|resolve)/([^/]+)/?(.*)")


class HubName(NamedTuple):
    repository: str
    quant: str | None  # or the name of a file
    revision: str | None


def read_hub_name(source: str, revision: str | None = None) -> HubName | None:
    """None if `source` cannot be a repository."""
    address = _ADDRESS.fullmatch(source)
    text = address[1].rstrip("/") if address else source
    if address and (page := _PAGE.fullmatch(text)):
        repository, kind, branch, path = map(unquote, page.groups())
        if revision not in (None, branch):
            raise UserError(f"{source} names the revision {branch}, not {revision}")
        revision = revision or (None if branch == "main" else branch)
        # A folder is named after its quantisation. Any file but a GGUF stands for the repository.
        quant = shard_names(path)[0] if kind == "tree" or path.lower().endswith(".gguf") else ""
    else:
        repository, _, quant = text.partition(":")
    # Repositories named like `org/Model.GGUF` exist, but a mistyped path is far more common.
    if not _REPOSITORY.fullmatch(repository) or (repository.endswith(".gguf") and not address):
        return None
    return HubName(repository, None if quant.lower() in ("", "latest") else quant, revision)
