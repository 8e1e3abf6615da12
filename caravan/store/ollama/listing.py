"""Ollama's models, as `caravan models` lists them."""

import os

from caravan.errors import UserError
from caravan.store.cache import CachedModel
from caravan.store.ollama.manifests import Manifest, list_manifests, read_layers


def list_ollama_models() -> list[CachedModel]:
    """Ollama's models that have a GGUF file. Checking that it is a stock one would be slow."""
    return list(filter(None, map(_describe, list_manifests())))


def _describe(manifest: Manifest) -> CachedModel | None:
    try:
        layers = read_layers(manifest.path, manifest.name)
    except UserError:
        return CachedModel(manifest.name, None, manifest.path, 0, damaged=True)
    paths = {layer: manifest.path_of(layer) for layer in layers}
    sizes = {layer: path.stat().st_size for layer, path in paths.items() if os.path.isfile(path)}
    if not (models := [layer for layer in layers if layer.kind == "model"]):
        return None
    damaged = any(sizes.get(layer) != layer.size_bytes for layer in layers)
    used = [models[-1], *(layer for layer in layers if layer.kind == "projector")]
    size_bytes = sum(sizes.get(layer, 0) for layer in used)
    return CachedModel(manifest.name, None, paths[models[-1]], size_bytes, damaged)
