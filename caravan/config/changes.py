"""Changes to a cluster that is serving."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol


@dataclass(frozen=True)
class LoadModel:
    settings: dict[str, Any]  # of a model in the config. `model` may be the name of a served one
    for_request: bool = False  # the request will wake it, and wants no change to a served model


@dataclass(frozen=True)
class UnloadModel:
    name: str


@dataclass(frozen=True)
class Reload:
    pass


Change = LoadModel | UnloadModel | Reload


class ChangeStatus(NamedTuple):
    """How far a change has come. Every kind but `progress` ends it."""

    kind: Literal["progress", "done", "refused", "unknown"]
    text: str


class Registrar(Protocol):
    def apply(self, change: Change) -> AsyncIterator[ChangeStatus]:
        """The change goes on even if nobody listens."""
