"""One OpenAI-compatible endpoint for llama.cpp models, from a laptop to a GPU cluster.

These names are the public API, and the packages inside `caravan` are internal. Each name is
imported when it is first used, since Ray and llama.cpp are slow to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from caravan.cluster.backend import BatchEntry, BatchKind
    from caravan.cluster.speculation.plugin import DraftModel, SimpleDraftModel
    from caravan.deploy.sdk.cluster import Cluster
    from caravan.deploy.serve.application import build_app
    from caravan.errors import ClusterError
    from caravan.llama.batch import LlamaBatch
    from caravan.llama.context import Context
    from caravan.llama.errors import BatchAddError, LlamaError
    from caravan.llama.model import Model
    from caravan.llama.sampler import Sampler

__all__ = [
    "BatchAddError",
    "BatchEntry",
    "BatchKind",
    "Cluster",
    "ClusterError",
    "Context",
    "DraftModel",
    "LlamaBatch",
    "LlamaError",
    "Model",
    "Sampler",
    "SimpleDraftModel",
    "build_app",
]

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


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'caravan' has no attribute {name!r}")
    return getattr(import_module(f"caravan.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
