"""Finds the model that a request means."""

from caravan.cluster.specs import Task
from caravan.server.errors import ApiError
from caravan.server.models import ServedModel

_PURPOSES = {"generate": "text generation", "embed": "embeddings", "rerank": "reranking"}


class Catalog:
    def __init__(self, models: list[ServedModel]) -> None:
        self.models = models
        self.by_name: dict[str, ServedModel] = {}
        for model in models:
            self.by_name |= {model.name: model} | model.aliases

    def find(self, name: str, task: Task | None = None) -> ServedModel:
        model = self.by_name.get(name) or self._implied(name, task)
        if task and model.task != task:
            raise ApiError(
                f"The model {model.name} is for {_PURPOSES[model.task]}, not {_PURPOSES[task]}",
                "model",
            )
        return model

    def _implied(self, name: str, task: Task | None) -> ServedModel:
        if len(self.models) == 1:
            return self.models[0]
        if not name:  # llama-server's clients send none
            return next((model for model in self.models if model.task == task), self.models[0])
        raise ApiError(
            f"The model {name[:200]!r} does not exist. Served here: {', '.join(self.by_name)}",
            "model",
            status=404,
            code="model_not_found",
        )
