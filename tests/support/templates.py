"""Real chat templates and vocabularies, from the pinned llama.cpp source."""

from functools import cache

from benchmarks.llama_source import llama_cpp_source
from caravan.llama.model import Model


def template_names():
    return sorted(path.stem for path in (llama_cpp_source() / "models/templates").glob("*.jinja"))


def real_template(name):
    return (llama_cpp_source() / f"models/templates/{name}.jinja").read_text(encoding="utf-8")


@cache
def real_vocabulary(name):
    return Model(llama_cpp_source() / f"models/ggml-vocab-{name}.gguf", vocab_only=True).vocabulary
