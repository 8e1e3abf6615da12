"""Ollama's store: `manifests/HOST/NAMESPACE/NAME/TAG` lists a model's layers, each in `blobs/`."""

import glob
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from caravan.errors import UserError, did_you_mean

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of the service that Linux installs
_DEFAULT_PARTS = ("registry.ollama.ai", "library")
_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MEDIA_TYPE = "application/vnd.ollama.image."


class Layer(NamedTuple):
    kind: str  # such as model, params, system or template
    blob_name: str
    size_bytes: int


@dataclass(frozen=True)
class Manifest:
    """Where one is. `read_layers` says what it holds."""

    store: Path
    parts: tuple[str, ...]  # the host, namespace, name and tag

    @property
    def path(self) -> Path:
        return self.store.joinpath("manifests", *self.parts)

    @property
    def name(self) -> str:
        """As `ollama list` shows it."""
        *place, tag = self.parts
        for default in _DEFAULT_PARTS:
            if place[0].lower() != default:
                break
            del place[0]
        return f"{'/'.join(place)}:{tag}"

    def path_of(self, layer: Layer) -> Path:
        return self.store / "blobs" / layer.blob_name

    def blob(self, layer: Layer) -> Path:
        """The layer's file, if it is whole."""
        path = self.path_of(layer)
        if not os.path.isfile(path) or path.stat().st_size != layer.size_bytes:
            raise damaged(self.name, f"its {layer.kind} layer, {path}, is missing or cut short")
        return path

    def weights(self) -> Path:
        layers = read_layers(self.path, self.name)
        if models := [layer for layer in layers if layer.kind == "model"]:
            return self.blob(models[-1])
        cause = "it has no weights, like a model that runs in Ollama's cloud"
        if any(layer.kind == "tensor" for layer in layers):
            cause = "its weights are in Ollama's own tensor format"
        raise UserError(f"Ollama's {self.name} has no GGUF file: {cause}")

    def projector(self) -> Path | None:
        layers = (one for one in read_layers(self.path, self.name) if one.kind == "projector")
        return next(map(self.blob, layers), None)


def ollama_stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):  # as Ollama reads it
        return [Path(os.path.expanduser(chosen)).absolute()]
    return [Path(os.path.expanduser("~/.ollama/models")), _SERVICE_STORE]


def list_manifests() -> list[Manifest]:
    """Where two stores have a name, the first store's."""
    found: dict[tuple[str, ...], Manifest] = {}
    for store in ollama_stores():
        for name in sorted(glob.glob("*/*/*/*", root_dir=store / "manifests")):
            manifest = Manifest(store, Path(name).parts)
            if (key := _key_of(manifest.name)) and os.path.isfile(manifest.path):
                found.setdefault(key, manifest)
    return sorted(found.values(), key=lambda manifest: manifest.name)


def find_manifest(source: str) -> Manifest | None:
    if (key := _key_of(source)) is None:
        return None
    return next((found for found in list_manifests() if _key_of(found.name) == key), None)


def absence(source: str) -> str:
    """The end of an error about `source`, which says that Ollama's store lacks it too.

    It is empty for what cannot be Ollama's name, and for a repository where Ollama has no store.
    """
    stores = ollama_stores()
    present = [store for store in stores if os.path.isdir(store)]
    key = _key_of(source)
    if key is None or source.lower().endswith(".gguf") or ("/" in source and not present):
        return ""
    if not present:
        return f"; Ollama has no readable store at {' or '.join(map(str, stores))} (OLLAMA_MODELS)"
    names = [manifest.name for manifest in list_manifests()]
    if tags := [name for name in names if (_key_of(name) or ())[:3] == key[:3]]:
        hint = f", which has {', '.join(tags)}"
    else:
        short = [name.removesuffix(":latest") for name in names]
        hint = did_you_mean(source, short, "`caravan models` lists what it has")
    return f"; nor is it in Ollama's store at {' or '.join(map(str, present))}{hint}"


def read_layers(manifest: Path, name: str) -> list[Layer]:
    """`name` is the model's, for errors."""
    try:
        listed = json.loads(read_text(manifest))["layers"] or []
        return [_layer(entry["mediaType"], entry["digest"], entry["size"]) for entry in listed]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise damaged(name, f"{manifest} is not a manifest") from None


def read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def is_blob(path: Path) -> bool:
    """Another machine's copy of one keeps its name."""
    return bool(_DIGEST.fullmatch(path.name))


def damaged(name: str, cause: str) -> UserError:
    return UserError(f"Ollama's {name} is damaged: {cause}; run `ollama pull {name}`")


def _layer(media_type: str, digest: str, size_bytes: int) -> Layer:
    if not (match := _DIGEST.fullmatch(digest)) or not isinstance(size_bytes, int):
        raise ValueError  # a digest becomes part of a path
    return Layer(media_type.removeprefix(_MEDIA_TYPE), f"sha256-{match[1]}", size_bytes)


def _key_of(name: str) -> tuple[str, ...] | None:
    """The same for each way to write one model's name."""
    if not (match := _NAME.fullmatch(name.lower())):
        return None
    defaults = (*_DEFAULT_PARTS, "", "latest")
    host, *rest = (part or default for part, default in zip(match.groups(), defaults, strict=True))
    return ("hf.co" if host == "huggingface.co" else host, *rest)
