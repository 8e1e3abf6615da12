"""Tells a stock GGUF from one that only Ollama can run.

Ollama writes many architectures in layouts of its own, and patches llama.cpp to translate them.
Its `llama/compat/README.md` lists them.
"""

import signal
import subprocess
import sys
from pathlib import Path

from caravan.errors import UserError
from caravan.llama.errors import LoadError
from caravan.llama.gguf_file import GgufFile, read_gguf
from caravan.store.inspect import inspect_model

# llama.cpp has the encoders for images and sound in another file, and other names for an MTP head.
_ENCODER_TENSORS = ("v.", "a.", "mm.", "s.", "model.vision_tower.")
_FOREIGN_TENSORS = (*_ENCODER_TENSORS, "mtp.")
# llama.cpp would load a file with these, ignore them, and so compute something else.
_FOREIGN_KEYS = (
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "gemma3.mm.tokens_per_image",
    "laguna.rope.swa.dimension_count",
    "laguna.rope.swa.freq_base",
    "mistral3.rope.scaling.beta_fast",
    "mistral3.rope.scaling.mscale_all_dim",
    "mistral3.rope.scaling_beta",
    "qwen35.ssm.v_head_reordered",
    "qwen35moe.ssm.v_head_reordered",
)
# It reads no weights. Its own process keeps an abort, and any GPU's memory, out of the caller's.
_TRIAL = """
import sys
from pathlib import Path
from caravan.llama.errors import LoadError
from caravan.llama.model import Model
from caravan.llama.options import ModelOptions
from caravan.llama.outline import Outline
try:
    Model(sys.argv[1], vocab_only=True)
    Outline(Path(sys.argv[1]), ModelOptions(), [])
except LoadError as error:
    print(str(error).replace(f"cannot load {sys.argv[1]}", "it does not load"))
"""


def check_stock(blob: Path, name: str) -> None:
    """Raises UserError unless llama.cpp can run this model layer of Ollama's `name` as it is."""
    try:
        cause = _foreign_layout(read_gguf(blob))
        inspect_model(blob)
    except (LoadError, UserError) as error:
        raise UserError(f"cannot use Ollama's {name}: {error}") from None
    if cause := cause or _refusal_of(blob):
        raise UserError(
            f"Ollama's {name} is not a stock GGUF that llama.cpp can load ({cause}); "
            "serve a GGUF of the same model from Hugging Face, as org/repo-GGUF[:QUANT]"
        )


def _foreign_layout(header: GgufFile) -> str:
    if tensor := next((name for name in header.tensors if name.startswith(_FOREIGN_TENSORS)), None):
        cause = f"it has Ollama's own tensors, such as {tensor}"
        if tensor.startswith(_ENCODER_TENSORS):
            cause += ": the model and its projector are one file, where llama.cpp needs two"
        return cause
    if key := next((key for key in _FOREIGN_KEYS if key in header.metadata), None):
        return f"it has Ollama's own setting {key}"
    kinds = (header.metadata.get(key) for key in ("general.architecture", "tokenizer.ggml.model"))
    return "it has Ollama's own tokeniser" if tuple(kinds) == ("gemma4", "llama") else ""


def _refusal_of(blob: Path) -> str:
    """Any other failure of the trial is of this machine's build, which the start explains."""
    command = [sys.executable, "-P", "-c", _TRIAL, str(blob)]
    trial = subprocess.run(command, capture_output=True, errors="replace", check=False)
    has_crashed = -trial.returncode in (signal.SIGABRT, signal.SIGSEGV, signal.SIGFPE)
    return "it crashes llama.cpp" if has_crashed else trial.stdout.strip()
