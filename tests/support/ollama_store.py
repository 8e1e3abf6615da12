"""Writes models as Ollama stores them. Point OLLAMA_MODELS at the folder."""

import hashlib
import json

import gguf
import numpy as np


def add_to_store(store, place, **layers):
    """`place` is HOST/NAMESPACE/NAME/TAG, or its end. Returns each layer's blob.

    A layer is given as bytes, text, a file, or a value to write as JSON.
    """
    parts = place.split("/")
    parts = ["registry.ollama.ai", "library"][: 4 - len(parts)] + parts
    manifest = store.joinpath("manifests", *parts)
    for folder in (manifest.parent, store / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    blobs, entries = {}, {}
    for kind, content in {"config": {"model_format": "gguf"}, **layers}.items():
        content = json.dumps(content) if isinstance(content, dict | list) else content
        data = content.encode() if isinstance(content, str) else content
        data = data if isinstance(data, bytes) else data.read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        blobs[kind] = store / "blobs" / f"sha256-{digest}"
        blobs[kind].write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        entries[kind] = {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}
    config = entries.pop("config") | {"mediaType": "application/vnd.docker.container.image.v1+json"}
    document = {"schemaVersion": 2, "config": config, "layers": list(entries.values())}
    manifest.write_text(json.dumps(document))
    return blobs


def altered(model, path, keys=None, tensor=None):
    """A copy with one more tensor, or other metadata. A key of None is left out."""
    reader, keys = gguf.GGUFReader(model), keys or {}
    values = {k: field.contents() for k, field in reader.fields.items() if "GGUF." not in k} | keys
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for key, value in values.items():
        if value is not None:
            types = reader.fields[key].types if key in reader.fields else None
            writer.add_key_value(key, value, *(types or [gguf.GGUFValueType.get_type(value)]))
    for old in reader.tensors:
        writer.add_tensor(old.name, old.data)
    if tensor:
        writer.add_tensor(tensor, np.zeros(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
