"""Real chat templates and vocabularies, from the pinned llama.cpp source."""

from functools import cache

from benchmarks.llama_source import llama_cpp_source
from caravan.llama.model import Model

_source = cache(llama_cpp_source)


def template_names():
    return sorted(path.stem for path in (_source() / "models/templates").glob("*.jinja"))


def real_template(name):
    return (_source() / f"models/templates/{name}.jinja").read_text(encoding="utf-8")


@cache
def real_vocabulary(name):
    return Model(_source() / f"models/ggml-vocab-{name}.gguf", vocab_only=True).vocabulary
