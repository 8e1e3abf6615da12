"""A draft model that costs as much as a real one and is nearly always wrong."""

import hashlib
import shutil
from pathlib import Path

from filelock import FileLock
from gguf import GGUFReader

from benchmarks.llama_source import TOOLS


def useless_draft(draft: Path) -> Path:
    """A copy of `draft` with its logits negated, so that it proposes the least likely token."""
    identity = f"{draft.resolve()} {draft.stat().st_mtime_ns}".encode()
    useless = TOOLS / f"useless-{hashlib.sha256(identity).hexdigest()[:8]}.gguf"
    with FileLock(TOOLS / "useless.lock"):
        if not useless.exists():
            partial = shutil.copyfile(draft, useless.with_suffix(".partial"))
            reader = GGUFReader(partial, "r+")
            norm = next(tensor for tensor in reader.tensors if tensor.name == "output_norm.weight")
            norm.data[:] = -norm.data
            reader.data.flush()
            partial.rename(useless)
    return useless
