"""A Llama rewritten as a sliding-window model, which gives real text from a window cache."""

import hashlib
from pathlib import Path

import numpy as np
from filelock import FileLock
from gguf import GGUFReader, GGUFValueType, GGUFWriter

from benchmarks.llama_source import TOOLS
from caravan.errors import UserError

_ARCHITECTURE = "granite_swa"  # a Llama with a window, attention sinks and some scales
_NO_SINK = -1e4
# SmolLM2 was trained to see its first token. With a window on every other layer its text decays.
_SLIDING_EVERY = 4


def window_model(model: Path, window: int) -> Path:
    """The window version of `model`, which is written once."""
    identity = f"{model.resolve()} {model.stat().st_mtime_ns} {_SLIDING_EVERY}".encode()
    path = TOOLS / f"window-{window}-{hashlib.sha256(identity).hexdigest()[:8]}.gguf"
    with FileLock(TOOLS / "window.lock"):
        if not path.exists():
            write_window_model(model, path.with_suffix(".partial"), window).rename(path)
    return path


def write_window_model(model: Path, path: Path, window: int) -> Path:
    """Within the window its logits are those of `model`, whose tensors it has."""
    reader = GGUFReader(model)
    if reader.fields["general.architecture"].contents() != "llama":
        raise UserError(f"{model} is not a Llama, so it cannot be given a window")
    writer = GGUFWriter(path, _ARCHITECTURE)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", "general.alignment"):
            kind = field.types[0]
            writer.add_key_value(
                _ARCHITECTURE + key.removeprefix("llama") if key.startswith("llama.") else key,
                field.contents(),
                kind,
                field.types[-1] if kind == GGUFValueType.ARRAY else None,
            )
    layers = reader.fields["llama.block_count"].contents()
    heads = reader.fields["llama.attention.head_count"].contents()
    writer.add_logit_scale(1.0)
    writer.add_sliding_window(window)
    writer.add_sliding_window_pattern([layer % _SLIDING_EVERY == 0 for layer in range(layers)])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for layer in range(layers):
        writer.add_tensor(f"blk.{layer}.attn_sinks.weight", np.full(heads, _NO_SINK, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
