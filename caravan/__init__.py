"""One OpenAI-compatible endpoint for llama.cpp models, from a laptop to a GPU cluster.

These names are the public API. `caravan.cluster`, `caravan.actors` and `caravan.deploy` are
internal. Each name is imported when it is first used, since Ray and llama.cpp are slow to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from caravan.actors.llama.batch import LlamaBatch
    from caravan.actors.llama.context import Context
    from caravan.actors.llama.errors import BatchAddError, LlamaError
    from caravan.actors.llama.model import Model
    from caravan.actors.llama.sampler import Sampler
    from caravan.cluster.scheduling.batch import BatchEntry, BatchKind
    from caravan.cluster.speculation.draft_model import DraftModel, SimpleDraftModel
    from caravan.deploy.application import build_app
    from caravan.deploy.python.calls import ClusterError
    from caravan.deploy.python.cluster import Cluster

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
    "BatchAddError": "actors.llama.errors",
    "BatchEntry": "cluster.scheduling.batch",
    "BatchKind": "cluster.scheduling.batch",
    "Cluster": "deploy.python.cluster",
    "ClusterError": "deploy.python.calls",
    "Context": "actors.llama.context",
    "DraftModel": "cluster.speculation.draft_model",
    "LlamaBatch": "actors.llama.batch",
    "LlamaError": "actors.llama.errors",
    "Model": "actors.llama.model",
    "Sampler": "actors.llama.sampler",
    "SimpleDraftModel": "cluster.speculation.draft_model",
    "build_app": "deploy.application",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'caravan' has no attribute {name!r}")
    return getattr(import_module(f"caravan.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
