"""One OpenAI-compatible endpoint for llama.cpp models, from a laptop to a GPU cluster.

These names are the public API, and the packages inside `caravan` are internal. Each name is
imported when it is first used, since Ray and llama.cpp are slow to load.
"""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would delay the command's handling of Ctrl-C
if TYPE_CHECKING:
    from typing import Any

    from caravan.cluster.backend import BatchEntry as BatchEntry
    from caravan.cluster.backend import BatchKind as BatchKind
    from caravan.cluster.speculation.plugin import DraftModel as DraftModel
    from caravan.cluster.speculation.plugin import SimpleDraftModel as SimpleDraftModel
    from caravan.deploy.sdk.cluster import Cluster as Cluster
    from caravan.deploy.serve.application import build_app as build_app
    from caravan.errors import ClusterError as ClusterError
    from caravan.llama.batch import LlamaBatch as LlamaBatch
    from caravan.llama.context import Context as Context
    from caravan.llama.errors import BatchAddError as BatchAddError
    from caravan.llama.errors import LlamaError as LlamaError
    from caravan.llama.model import Model as Model
    from caravan.llama.sampler import Sampler as Sampler

_MODULES = {
    "BatchAddError": "llama.errors",
    "BatchEntry": "cluster.backend",
    "BatchKind": "cluster.backend",
    "Cluster": "deploy.sdk.cluster",
    "ClusterError": "errors",
    "Context": "llama.context",
    "DraftModel": "cluster.speculation.plugin",
    "LlamaBatch": "llama.batch",
    "LlamaError": "llama.errors",
    "Model": "llama.model",
    "Sampler": "llama.sampler",
    "SimpleDraftModel": "cluster.speculation.plugin",
    "build_app": "deploy.serve.application",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> "Any":
    if name not in _MODULES:
        raise AttributeError(f"module 'caravan' has no attribute {name!r}")
    return getattr(import_module(f"caravan.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
